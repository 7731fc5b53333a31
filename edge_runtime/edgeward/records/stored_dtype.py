"""Structured dtypes whose field names on disk are independent of their field names in memory."""

from collections.abc import Mapping

import numpy as np

_METADATA_KEY = "stored_names"


def define_stored_dtype(fields: Mapping[str, tuple]) -> np.dtype:
    """Return an aligned structured dtype that also records each field's stored name.

    `fields` maps each stored name to a NumPy field: (name in memory, type) or (name in memory, type, shape).
    The stored names, the types and their order are part of a stored format. The names in memory are not.
    """
    return np.dtype(list(fields.values()), align=True, metadata={_METADATA_KEY: tuple(fields)})


def get_stored_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype with the memory layout of `dtype` and its stored field names, for `ndarray.view`.

    An unstructured dtype is returned as it is. A structured one must come from `define_stored_dtype`.
    """
    if dtype.names is None:
        return dtype
    if not dtype.metadata or _METADATA_KEY not in dtype.metadata:
        raise TypeError(f"{dtype} has no stored field names. Define it with define_stored_dtype().")
    field_types = [dtype[name] for name in dtype.names]
    return np.dtype(list(zip(dtype.metadata[_METADATA_KEY], field_types, strict=True)), align=True)
