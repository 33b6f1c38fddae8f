"""The installed flashbax and the layer, side by side. Steps are numbered, so draws name them."""

import contextlib
import functools
import io
import warnings

import flashbax
import jax
import numpy as np

import jaxreplay.flashbax as fbx
from tests.support.checks import assert_close
from tests.support.draws import keys

BATCH, DRAWS = 8, 256
EXAMPLE = {"id": np.int32(0), "obs": np.zeros(2, np.float32)}
FIELDS = "experience", "is_full", "current_index", "running_index", "read_index", "write_index"


def steps(ids):
    ids = np.asarray(ids, np.int32)
    return {"id": ids, "obs": np.stack([ids / 2, -ids], -1).astype(np.float32)}


def numbered(shape, first=1):
    return steps(first + np.arange(np.prod(shape, dtype=int)).reshape(shape))


def make(library, kind, *args, **options):
    """A bundle, without flashbax's notices."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return getattr(library, f"make_{kind}")(*args, **options)


@functools.cache
def jitted(kind, *args, **options):
    """flashbax's bundle and ours, jitted. A buffer's `sample` draws many batches."""

    def compiled(bundle):
        functions = {x: getattr(bundle, x, None) for x in ("add", "sample", "set_priorities")}
        if kind != "trajectory_queue":
            functions["sample"] = jax.vmap(bundle.sample, (None, 0))
        return bundle.replace(**{x: jax.jit(f) for x, f in functions.items() if f})

    return [compiled(make(library, kind, *args, **options)) for library in (flashbax, fbx)]


def initial(bundle):
    return bundle.init(jax.device_put(EXAMPLE))


def drawn(bundle, state):
    """By the ids of each example that came: its frequency, and any index and probability."""
    sample = jax.device_get(bundle.sample(state, keys(DRAWS)))
    data = sample.experience
    if isinstance(data, tuple):
        data = jax.tree.map(lambda *xs: np.stack(xs, 2), data.first, data.second)
    assert_close(data, steps(data["id"]))
    ids, first, counts = np.unique(
        data["id"].reshape(DRAWS * BATCH, -1), axis=0, return_index=True, return_counts=True
    )
    columns = [counts]
    if hasattr(sample, "indices"):
        columns += [sample.indices.ravel()[first], sample.probabilities.ravel()[first]]
    return {tuple(x): row for x, *row in zip(ids.tolist(), *columns, strict=True)}


def assert_same_fields(theirs, ours, fields=FIELDS):
    for name in fields:
        assert hasattr(theirs, name) == hasattr(ours, name), name
        if hasattr(theirs, name):
            assert_close(getattr(ours, name), getattr(theirs, name))
            assert jax.tree.all(
                jax.tree.map(
                    lambda a, b: a.dtype == b.dtype, getattr(ours, name), getattr(theirs, name)
                )
            )


def assert_same_draws(theirs, ours):
    """Of two results of `drawn`: the same examples, with the same indices and probabilities."""
    assert ours.keys() == theirs.keys()
    assert_close({x: ours[x][1:] for x in ours}, {x: theirs[x][1:] for x in ours}, rtol=1e-4)
