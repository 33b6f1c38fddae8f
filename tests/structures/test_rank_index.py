"""The rank index keeps exact ranks, and merges rarely."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.structures.rank_index import RankIndex
from tests.support.checks import assert_close
from tests.support.draws import row
from tests.support.model import power_law


@pytest.mark.first_is_quick
def test_ranks_match_a_numpy_sort_across_many_merges(platform):
    capacity, rng = 5000, np.random.default_rng(0)
    buffer = jr.item_buffer(0, capacity, sampler=jr.RankBased())
    priority, seen, added, merges, old = {}, 1.0, 0, 0, []
    for step in range(250):
        used = int(buffer._router.cores[0].selector.index.log_used)
        n = 2600 if step % 50 == 7 else 200  # some longer than the log
        if step % 97 == 96:
            buffer, priority, seen = buffer.clear(), {}, 1.0
        elif step % 2 == 0 or step % 100 == 57:
            buffer = buffer.add(np.arange(added, added + n))
            priority |= dict.fromkeys(range(added, added + n), seen)
            added += n
            priority = {id: p for id, p in priority.items() if id >= added - capacity}
        else:
            batch = jax.device_get(buffer.sample(jax.random.key(step), n))
            old.append(batch)
            batch = batch if rng.random() < 0.7 else old[rng.integers(len(old))]
            new = rng.integers(-6, 7, len(batch.data)) / 2  # many ties
            buffer, best = buffer.update_priorities(batch.index, new), {}
            for id, p in zip(batch.data[batch.valid], abs(new)[batch.valid], strict=True):
                if id in priority:
                    best[id] = max(p, best.get(id, 0))
            priority, seen = priority | best, max([seen, *best.values()])
        merges += int(buffer._router.cores[0].selector.index.log_used) < used
        ids = np.array(list(priority), int)
        wanted = ids[np.lexsort((-ids, -np.array(list(priority.values()))))]
        top = jax.device_get(buffer.top(capacity))
        np.testing.assert_array_equal(top.data[top.valid], wanted)
        assert_close(top.probability[top.valid], power_law(len(ids), 0.7))
    assert merges > 20


@pytest.mark.portable
@pytest.mark.slow
def test_under_vmap_merges_are_rare_whatever_each_buffer_is_given(monkeypatch):
    merges, merged = [], RankIndex._merged

    def counted(index):
        jax.debug.callback(lambda: merges.append(1))
        return merged(index)

    monkeypatch.setattr(RankIndex, "_merged", counted)

    def run(masks):
        def step(buffer, mask):
            return buffer.add(jnp.arange(8), mask=mask).clear(where=mask.all()), None

        buffer = jr.item_buffer(0, 203, sampler=jr.RankBased())
        return jax.lax.scan(step, buffer, masks)[0]

    masks = np.random.default_rng(0).random((16, 100, 8)) < np.linspace(0.1, 0.9, 16)[:, None, None]
    buffers = jax.block_until_ready(jax.vmap(run)(masks))
    jax.effects_barrier()
    assert len(merges) == 3
    assert row(buffers, 0).size == masks[0].sum()
