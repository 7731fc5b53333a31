"""Split a JSON array into its items, in memory that does not grow with their number."""

from collections.abc import Iterable
from itertools import pairwise

import msgspec
import numpy as np

# A `Raw` takes 56 bytes, so a list of them is built only for an array whose commas are this far apart.
_MIN_BYTES_PER_COMMA = 8


def split_json_array(array: bytes) -> Iterable[bytes]:
    """Return the JSON text of each item of `array`, which must be valid JSON with no outer whitespace."""
    if array.count(b",") * _MIN_BYTES_PER_COMMA <= len(array):
        return map(bytes, msgspec.json.decode(array, type=list[msgspec.Raw]))
    return (array[start + 1 : end] for start, end in pairwise(_find_item_separators(array).data))


def _find_item_separators(array: bytes) -> np.ndarray:
    """Return the offsets of the outer brackets of `array`, and of the commas between its items."""
    codes = np.frombuffer(array.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    codes = codes * ~np.logical_xor.accumulate(codes == ord('"'))  # zeroes the contents of strings
    depth_steps = ((codes == ord("[")) | (codes == ord("{"))).view(np.int8)
    depth_steps -= (codes == ord("]")) | (codes == ord("}"))
    is_separator = (codes == ord(",")) & (depth_steps.cumsum(dtype=np.int32) == 1)
    is_separator[[0, -1]] = True
    return np.flatnonzero(is_separator)
