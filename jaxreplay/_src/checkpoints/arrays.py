"""Arrays in files, through TensorStore, and their way to and from the devices."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from jax import Array
from jax.sharding import Sharding

from jaxreplay._src.inputs.casts import DType
from jaxreplay._src.inputs.spec import Shape

_CODECS = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}, {"name": "crc32c"}]
# Every chunk is written, so that a missing one is an error rather than zeros.
_STRICT = {"store_data_equal_to_fill_value": True, "fill_missing_data_reads": False}
_FORMAT_1_CACHE_BYTES = 2**27  # its chunks are larger than our slices, and should be decoded once


def _bits(dtype: DType) -> np.dtype:
    """Zarr lacks most of the narrow types, so a file holds their bits."""
    narrow = dtype.kind == "V" or (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4)
    return np.dtype(f"u{dtype.itemsize}") if narrow else dtype


def _kvstore(folder: Path) -> dict[str, Any]:
    # Some file systems have no locks. Ours are not needed: each chunk has one writer, and a file
    # is still replaced in one step.
    unlocked = {"file_io_locking": {"mode": "none"}}
    return {"driver": "file", "path": f"{folder.as_posix()}/", **unlocked}


@contextlib.contextmanager
def _writing(where: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # which TensorStore raises for a full disk too
        raise OSError(f"cannot write to {where}: {_brief(error)}") from error


@contextlib.contextmanager
def _reading(where: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        raise ValueError(f"{where} is damaged or unreadable: {_brief(error)}") from error


def _brief(error: Exception) -> str:
    return str(error).partition(" [")[0]  # the rest locates it in TensorStore's source


def write_file(file: Path, text: str) -> None:
    """Replace a file in one step, and durably."""
    with _writing(file):
        ts.KvStore.open(_kvstore(file.parent)).result().write(file.name, text).result()


class ArrayFile(NamedTuple):
    """One array in a checkpoint."""

    tensor: Any  # a TensorStore
    path: Path

    @classmethod
    def create(cls, path: Path, shape: Shape, dtype: DType, chunk: Shape) -> Self:
        """Every process of a distributed run may create the same store."""
        metadata = {
            "shape": shape,
            "data_type": _bits(dtype).name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": _CODECS,
        }
        spec = {"driver": "zarr3", "kvstore": _kvstore(path), "metadata": metadata, **_STRICT}
        with _writing(path):
            return cls(ts.open(spec, create=True, open=True).result(), path)

    def write(self, x: Array | np.ndarray, at: tuple[slice, ...] = ()) -> list[Any]:
        """Start to write this process's part of `x` to the region `at`. Returns the futures.

        What lies past the region's end is padding.
        """
        parts: Any = [((), x)]
        if isinstance(x, jax.Array):
            parts = [(s.index, s.data) for s in x.addressable_shards if s.replica_id == 0]
        futures = []
        for index, data in parts:
            region = self._region(at, index)
            unpadded: Any = (*map(slice, region.shape), ...)
            values = np.asarray(data)[unpadded]
            futures.append(region.write(values.view(_bits(x.dtype))).commit)
        return futures

    def _region(self, at: tuple[slice, ...], index: tuple[slice, ...]) -> Any:
        def within(tensor: Any, slices: tuple[slice, ...]) -> Any:
            clipped = (slice(*x.indices(n)) for x, n in zip(slices, tensor.shape, strict=False))
            return tensor[tuple(clipped)].translate_to[0] if slices else tensor

        return within(within(self.tensor, at), index)

    def read(self, at: tuple[slice, ...] = (), index: tuple[slice, ...] = ()) -> np.ndarray:
        with _reading(self.path):
            return self._region(at, index).read().result()

    def onto(
        self,
        sharding: Sharding | None,
        like: jax.ShapeDtypeStruct,
        at: tuple[slice, ...] = (),
    ) -> Array:
        """The region `at` on the devices, padded to the shape of `like`."""
        shape = like.shape if sharding is None else sharding.shard_shape(like.shape)

        def part(index: Any) -> np.ndarray:
            values = self.read(at, index)
            if values.shape != shape:
                values = np.pad(values, [(0, n) for n in np.subtract(shape, values.shape)])
            return values.view(like.dtype)

        if sharding is None:  # uncommitted, as the arrays of a fresh buffer are
            return jax.device_put(part(()))
        return jax.make_array_from_callback(like.shape, sharding, part)

    def expect(self, like: jax.ShapeDtypeStruct) -> Self:
        """Refuse an array that is not what the settings imply, before memory is taken for it."""
        shape, dtype = self.tensor.shape, self.tensor.dtype.numpy_dtype
        with _reading(self.path):
            if (shape, _bits(dtype)) != (like.shape, _bits(like.dtype)):
                raise ValueError(
                    f"it holds {dtype}{list(shape)}, but the manifest implies "
                    f"{like.dtype}{list(like.shape)}"
                )
            if not self.tensor.storage_statistics(query_fully_stored=True).result().fully_stored:
                raise ValueError("some of its chunks are missing")
        return self


class Writes(contextlib.AbstractContextManager["Writes"]):
    """Lets each group of writes overlap the next. None outlives the block, even if one fails."""

    def __init__(self) -> None:
        self._running: list[tuple[Path, Any]] = []

    def start(self, group: list[tuple[ArrayFile, Any, tuple[slice, ...]]]) -> None:
        """Start to write each array to its region of a file, and wait for the earlier group."""
        earlier = len(self._running)
        for store, x, at in group:
            self._running += [(store.path, future) for future in store.write(x, at)]
        for _ in range(earlier):
            path, future = self._running[0]
            with _writing(path):
                future.result()
            del self._running[0]

    def __exit__(self, failure: Any, *_: Any) -> None:
        for _path, future in self._running:
            future.exception()
        if failure is None:
            self.start([])


def open_all(folder: Path, names: list[str]) -> dict[str, ArrayFile]:
    specs = {x: {"driver": "zarr3", "kvstore": _kvstore(folder / x)} for x in names}
    return _open(folder, specs, ts.Context())


def open_format_1(folder: Path) -> dict[str, ArrayFile]:
    """The arrays that Orbax wrote: Zarr 2, inside one OCDBT database."""
    database = {"driver": "ocdbt", "base": _kvstore(folder)}
    with _reading(folder):
        keys = [key.decode() for key in ts.KvStore.open(database).result().list().result()]
    names = [key.removesuffix("/.zarray") for key in keys if key.endswith("/.zarray")]
    specs = {x: {"driver": "zarr", "kvstore": database | {"path": x}} for x in names}
    cache = {"cache_pool": {"total_bytes_limit": _FORMAT_1_CACHE_BYTES}}
    return _open(folder, specs, ts.Context(cache))


def _open(folder: Path, specs: dict[str, Any], context: Any) -> dict[str, ArrayFile]:
    with _reading(folder):
        opening = {x: ts.open(specs[x] | _STRICT, read=True, context=context) for x in specs}
        return {x: ArrayFile(future.result(), folder / x) for x, future in opening.items()}
