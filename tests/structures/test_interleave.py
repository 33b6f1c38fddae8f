import jax
import numpy as np
import pytest

from jaxreplay._src.structures.bitmap import interleave
from jaxreplay._src.xla.indexing import NOWHERE


@pytest.mark.parametrize("size", [70, 1024], ids=["dense", "sparse"])
def test_interleaving_is_inserting_into_a_list(size):
    rng, run = np.random.default_rng(0), jax.jit(interleave)
    old, new = rng.permutation(size).astype(np.int32), -1 - np.arange(8, dtype=np.int32)
    edges = [range(8), range(28, 36), range(size - 8, size), [0, 31, 32, 63, size - 1], []]
    for positions in [*edges, *(rng.choice(size, 8, replace=False) for _ in range(20))]:
        expected = old.tolist()
        for position, value in sorted(zip(positions, new, strict=False)):
            expected.insert(position, value)
        padded = np.array([*positions, *[NOWHERE] * (8 - len(positions))], np.int32)
        assert run(old, padded, new).tolist() == expected[:size]
