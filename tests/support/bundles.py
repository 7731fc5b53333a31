"""Creates bundles that differ from the starter in one way."""

import msgspec

from edgeward.inference.bundle import Bundle


def create_modified_bundle(path, required_field=None, **changes):
    """Save a copy of the starter at `path` with `changes` to its spec, and return it.

    Its model reads the optional flow field `required_field`, if given. Its version depends on `path.name`.
    """
    starter = Bundle.read_file()
    if required_field:
        names = (required_field, *starter.spec.scaling.names[1:])
        changes["scaling"] = msgspec.structs.replace(starter.spec.scaling, names=names)
    spec = msgspec.structs.replace(starter.spec, **changes)
    manifest = msgspec.structs.replace(starter.manifest, model=spec, scores={"as": path.name})
    Bundle.from_files(manifest, starter.files, "").write_file(path)
    return Bundle.read_file(path)
