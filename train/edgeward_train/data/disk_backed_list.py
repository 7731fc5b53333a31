"""An append-only list that moves to disk when it is large, so that memory does not grow with the data."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator

_MAX_MEMORY_BYTES = 32_000_000


class DiskBackedList[Item]:
    """Stores pickled items in a temporary file.

    The file is anonymous and is deleted with the list, so only data that this object wrote is unpickled.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        self._offsets = [0]  # item i occupies the bytes from _offsets[i] to _offsets[i + 1]
        weakref.finalize(self, self._file.close)

    def append(self, item: Item) -> None:
        self._file.seek(self._offsets[-1])
        byte_count = self._file.write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
        self._offsets.append(self._offsets[-1] + byte_count)

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Item:
        self._file.seek(self._offsets[index])
        return pickle.loads(self._file.read(self._offsets[index + 1] - self._offsets[index]))

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))
