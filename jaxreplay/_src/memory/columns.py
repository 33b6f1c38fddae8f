"""The ways in which the host holds one leaf of every row: plain, in a file, or compressed."""

import math
import mmap
from typing import Any, Protocol

import numpy as np
import zstandard

from jaxreplay._src.inputs.spec import Leaf

WORTH_COMPRESSING = 1024  # bytes in a row; compressing costs about 70 more for each
_BLOCK = 256  # rows that share a reference
_LONG_RUN = 2**20  # bytes


class Column(Protocol):
    """`rows` is a flat array of row numbers, and the data is `[len(rows), *leaf.shape]`."""

    def read(self, rows: np.ndarray) -> np.ndarray:
        """A copy. Rows that were never written hold zeros."""

    def write(self, rows: np.ndarray, data: np.ndarray) -> None: ...


class Plain:
    """A NumPy array, whose pages the system provides only once they are written."""

    def __init__(self, rows: int, leaf: Leaf) -> None:
        self._array = np.zeros((rows, *leaf.shape), leaf.dtype)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._array.take(rows, 0)

    def write(self, rows: np.ndarray, data: np.ndarray) -> None:
        self._array[rows] = data


class Mapped:
    """A file, which is mapped twice: the system reads ahead in one mapping, and not in the other.

    Reading ahead makes a save fast, but would read a batch's bytes from the disk 70 times over.
    """

    def __init__(self, descriptor: int, rows: int, leaf: Leaf) -> None:
        self._row_bytes = row_bytes(leaf)
        self.mappings = [mmap.mmap(descriptor, rows * self._row_bytes) for _ in range(2)]
        if hasattr(mmap, "MADV_RANDOM"):  # not on Windows
            self.mappings[1].madvise(mmap.MADV_RANDOM)
        self._in_order, self._scattered = (
            np.ndarray((rows, *leaf.shape), leaf.dtype, x) for x in self.mappings
        )

    def read(self, rows: np.ndarray) -> np.ndarray:
        runs = 1 + np.count_nonzero(np.diff(np.sort(rows)) > 1)
        is_in_order = len(rows) * self._row_bytes >= runs * _LONG_RUN
        return (self._in_order if is_in_order else self._scattered).take(rows, 0)

    def write(self, rows: np.ndarray, data: np.ndarray) -> None:
        self._in_order[rows] = data


class Compressed:
    """Each row alone, as the compressed difference between its bytes and those of a reference.

    The reference is the first row of its block, which in a ring is a recent frame of the same
    environment. A row keeps its reference alive, so overwriting one row never affects another.
    """

    def __init__(self, rows: int, leaf: Leaf) -> None:
        self._leaf, zeros = leaf, bytes(row_bytes(leaf))
        self._differences, self._references = np.empty(rows, object), np.empty(rows, object)
        self._differences.fill(zstandard.compress(zeros))
        self._references.fill(zeros)
        self._of_block: dict[int, bytes] = {}

    def read(self, rows: np.ndarray) -> np.ndarray:
        data = np.frombuffer(bytearray().join(self._references[rows].tolist()), np.uint8)
        if len(rows):  # in one call, since each has to win the GIL back from the actors
            compressed = self._differences[rows].tolist()
            parts: Any = zstandard.ZstdDecompressor().multi_decompress_to_buffer(compressed)
            data += np.frombuffer(b"".join([parts[i] for i in range(len(rows))]), np.uint8)
        return data.view(self._leaf.dtype).reshape(len(rows), *self._leaf.shape)

    def write(self, rows: np.ndarray, data: np.ndarray) -> None:
        compressor = zstandard.ZstdCompressor(level=1)
        data = np.ascontiguousarray(data).reshape(len(rows), -1).view(np.uint8)
        for row, own in zip(rows.tolist(), data, strict=True):
            block, place = divmod(row, _BLOCK)
            if place == 0 or block not in self._of_block:
                self._of_block[block] = own.tobytes()
            reference = self._of_block[block]
            compressed = compressor.compress(own - np.frombuffer(reference, np.uint8))
            # That holds on to room for the worst case, and a copy does not.
            self._differences[row], self._references[row] = bytes(memoryview(compressed)), reference


def row_bytes(leaf: Leaf) -> int:
    return math.prod(leaf.shape) * leaf.dtype.itemsize
