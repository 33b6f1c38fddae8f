"""Arrays in files, through TensorStore, and their way to and from the devices."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from jax import Array
from jax.sharding import Sharding

from jaxreplay._src.checkpoints.locations import Location, brief, failing
from jaxreplay._src.inputs.casts import DType
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.xla.sums import ceil_div

_CODECS = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}, {"name": "crc32c"}]
# A chunk of zeros is written too, so that reading a missing one can be an error.
_STRICT = {"store_data_equal_to_fill_value": True, "fill_missing_data_reads": False}
_CACHE_BYTES = 2**27  # of decoded chunks, for reads that are smaller than a chunk


def _bits(dtype: DType) -> np.dtype:
    """Zarr lacks most of the narrow types, so a file holds their bits."""
    narrow = dtype.kind == "V" or (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4)
    return np.dtype(f"u{dtype.itemsize}") if narrow else dtype


def _spec(store: Any) -> Any:
    """An open key-value store, in the form that every supported TensorStore takes."""
    return store.spec(retain_context=True)


@contextlib.contextmanager
def _reading(where: Location) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        raise ValueError(f"{where} is damaged or unreadable: {brief(error)}") from error


class ArrayFile(NamedTuple):
    """One array in a checkpoint."""

    tensor: Any  # a TensorStore
    path: Location

    @classmethod
    def create(cls, path: Location, shape: Shape, dtype: DType, chunk: Shape) -> Self:
        """Every process of a distributed run may create the same store."""
        metadata = {
            "shape": shape,
            "data_type": _bits(dtype).name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": _CODECS,
        }
        spec = {"driver": "zarr3", "metadata": metadata, **_STRICT}
        with failing(f"write to {path}"):
            return cls(
                ts.open(spec, kvstore=_spec(path.store), create=True, open=True).result(), path
            )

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

    def take(self, member: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
        """Some `rows` of one member, which are numbered along the axis after the members'."""
        with _reading(self.path):
            return self.tensor[member].translate_to[0][rows].read().result()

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
        return self

    def all_stored(self) -> Self:
        with _reading(self.path):
            if not self.tensor.storage_statistics(query_fully_stored=True).result().fully_stored:
                raise ValueError("some of its chunks are missing")
        return self

    @property
    def chunk(self) -> Shape:
        """The shape of a chunk. A scalar, or an array that was made in memory, is a single one."""
        chunk = self.tensor.chunk_layout.read_chunk.shape
        return chunk if chunk and all(chunk) else self.tensor.shape

    def regions(self) -> Iterator[tuple[str, tuple[slice, ...]]]:
        """The name of each chunk's file, whether or not it was written, and the part it holds."""
        chunk = self.chunk
        for at in np.ndindex(*map(ceil_div, self.tensor.shape, chunk)):
            region = tuple(slice(i * n, (i + 1) * n) for i, n in zip(at, chunk, strict=True))
            yield ".".join(["c", *map(str, at)]), region


class Writes(contextlib.AbstractContextManager["Writes"]):
    """Lets each group of writes overlap the next. None outlives the block, even if one fails."""

    def __init__(self) -> None:
        self._running: list[tuple[Location, Any]] = []

    def start(self, group: list[tuple[ArrayFile, Any, tuple[slice, ...]]]) -> None:
        """Start to write each array to its region of a file, and wait for the earlier group."""
        earlier = len(self._running)
        for store, x, at in group:
            self._running += [(store.path, future) for future in store.write(x, at)]
        for _ in range(earlier):
            path, future = self._running[0]
            with failing(f"write to {path}"):
                future.result()
            del self._running[0]

    def __exit__(self, failure: Any, *_: Any) -> None:
        for _path, future in self._running:
            future.exception()
        if failure is None:
            self.start([])


def open_all(folder: Location, names: list[str], cached: bool) -> dict[str, ArrayFile]:
    stores = {name: (folder / name).store for name in names}
    return _open(folder, "zarr3", stores, _CACHE_BYTES if cached else 0)


def open_format_1(folder: Location) -> dict[str, ArrayFile]:
    """The arrays that Orbax wrote: Zarr 2 in one OCDBT database, in chunks larger than ours."""
    with _reading(folder):
        database = ts.KvStore.open({"driver": "ocdbt", "base": _spec(folder.store)}).result()
        keys = [key.decode() for key in database.list().result()]
    names = [key.removesuffix("/.zarray") for key in keys if key.endswith("/.zarray")]
    return _open(folder, "zarr", {name: database + f"{name}/" for name in names}, _CACHE_BYTES)


def _open(
    folder: Location, driver: str, stores: dict[str, Any], cache_bytes: int
) -> dict[str, ArrayFile]:
    context = ts.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    spec = {"driver": driver, "recheck_cached_data": False, **_STRICT}  # Its files never change.
    with _reading(folder):
        opening = {
            x: ts.open(spec, kvstore=_spec(stores[x]), read=True, context=context) for x in stores
        }
        return {x: ArrayFile(future.result(), folder / x) for x, future in opening.items()}
