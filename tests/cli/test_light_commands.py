import subprocess
import sys


def test_client_commands_import_no_numerical_library():
    modules = [f"cli.commands.{name}" for name in ("watch", "mute", "accept", "review", "relearn")]
    modules.append("fleet.dispatch")
    code = "".join(f"import edgeward.{name}\n" for name in modules) + "import sys; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "numba", "polars"} & set(loaded_modules)
