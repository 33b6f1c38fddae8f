"""Random sequences of operations give what the naive model gives, after every step."""

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jaxreplay as jr
from tests.support.checks import assert_close
from tests.support.draws import row
from tests.support.kinds import ENVS, SAMPLERS, Items, Sequences, Transitions, every
from tests.support.model import Model

PRIORITIES = np.float32([0, 0.5, 0.5, -0.5, 1, 2, -2, 2.7, 7, np.nan, np.inf])
OPERATIONS = ["add"] * 6 + ["update"] * 4 + ["clear", "keep", "special", "alpha"]
ROWS = 8


class Run:
    """A buffer and its model, driven together."""

    def __init__(self, kind, sampler, seed, times):
        self.kind, self.times, self.rng = kind, times, np.random.default_rng(seed)
        self.buffer, self.model = kind.make(sampler), Model(kind.model(), sampler)
        self.model.refresh()
        self.drawn = []  # (index, id) of rows old and new

    def add(self):
        shape = (self.rng.choice(self.times), ENVS)
        steps, mask = self.kind.inputs(self.rng, shape), self.rng.random(shape) < 0.85
        priority = self.rng.choice(PRIORITIES, shape)
        self.buffer = self.buffer.add(steps, priority=priority, mask=mask)
        kept = zip(*np.nonzero(mask), strict=True)
        self.model.add([(at[1], row(steps, at), float(priority[at])) for at in kept])

    def update(self):
        if not self.drawn:
            return
        picks = self.rng.integers(max(len(self.drawn) - 5 * ROWS, 0), len(self.drawn), ROWS)
        indices, ids = zip(*(self.drawn[i] for i in picks), strict=True)
        index = jax.tree.map(lambda *xs: np.stack(xs), *indices)
        priorities = self.rng.choice(PRIORITIES, ROWS)
        self.buffer = self.buffer.update_priorities(index, priorities)
        self.model.update(ids, priorities.tolist())
        wanted = [self.model.priority.get(id, 0.0) for id in ids]
        assert_close(self.buffer.priorities(index), np.array(wanted))

    def clear(self):
        self.buffer = self.buffer.clear()
        self.model.clear()

    def keep(self):
        self.buffer = self.buffer.clear(where=False)

    def alpha(self):
        alpha = self.rng.choice([0.0, 0.5, 1.0])
        self.buffer = self.buffer.with_alpha(alpha)
        self.model.alpha = alpha

    def special(self):
        storage = self.model.storage
        if isinstance(self.kind, Items):
            self.buffer, popped = self.buffer.pop(3)
            ids = np.asarray(popped.data["id"])[np.asarray(popped.valid)]
            assert ids.tolist() == [item["id"] for item, _ in storage.items[:3]]
            del storage.items[:3]
        elif getattr(self.kind, "episodes", True):
            where, final_obs = self.rng.random(ENVS) < 0.6, None
            if isinstance(self.kind, Transitions) and self.rng.random() < 0.5:
                final_obs = self.kind.inputs(self.rng, (ENVS,)).obs
            self.buffer = self.buffer.end_episodes(where=where, final_obs=final_obs)
            for env in np.flatnonzero(where):
                storage.end(env, None if final_obs is None else final_obs[env])
        self.model.refresh()

    def check(self):
        model, size = self.model, len(self.model.examples)
        assert (self.buffer.size, self.buffer.rejected_priorities) == (size, model.rejected)
        top = jax.device_get(self.buffer.top(self.buffer.capacity + 1))
        ranked = self.kind.ids(top.data)[:size].tolist()
        assert top.valid.tolist() == [i < size for i in range(len(top.valid))]
        assert sorted(ranked) == sorted(model.examples)
        self.check_rows(top)
        priorities = [model.priority[id] for id in ranked]
        assert_close(np.asarray(self.buffer.priorities(top.index))[:size], np.array(priorities))
        assert priorities == sorted(priorities, reverse=True)
        if isinstance(model.sampler, jr.RankBased):
            born = model.born
            if isinstance(self.kind, Items):
                born = {id: i for i, id in enumerate(model.examples)}
            order = [(model.priority[id], born[id]) for id in ranked]
            assert order == sorted(order, reverse=True)
        if getattr(model.sampler, "segments", None) is None:
            assert_close(top.probability[:size], model.probabilities(ranked))
        assert top.probability.sum() == pytest.approx(min(size, 1), rel=1e-5)
        self.check_sample(dict(zip(ranked, top.probability, strict=False)))

    def check_sample(self, probability):
        key, size = jax.random.key(self.rng.integers(2**31)), len(probability)
        batch = jax.device_get(self.buffer.sample(key, ROWS, beta=0.5, normalize=None))
        self.check_rows(batch)
        ids = self.kind.ids(batch.data).tolist()
        self.drawn += [(row(batch.index, i), id) for i, id in enumerate(ids)]
        ids = [id for id in ids if id]
        wanted = np.array([probability[id] for id in ids], np.float64)
        if getattr(self.model.sampler, "replace", True) is False:
            assert len(set(ids)) == len(ids) == min(size, ROWS)
            wanted *= len(ids) / ROWS
        else:
            assert len(ids) == ROWS * (size > 0)
        assert_close(batch.probability[batch.valid], wanted)
        assert_close(batch.weight[batch.valid], (size * wanted) ** -0.5)

    def check_rows(self, batch):
        for i, id in enumerate(self.kind.ids(batch.data).tolist()):
            if batch.valid[i]:
                example, in_episode, _ = self.model.examples[id]
                assert_close(row(batch.data, i), example)
                assert in_episode == (None if in_episode is None else batch.in_episode[i].tolist())
            else:
                rest = batch.data, batch.weight, batch.probability, batch.in_episode
                assert not any(leaf[i].any() for leaf in jax.tree.leaves(rest))


def follow_the_model(kind, sampler, times=(3,), examples=5):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.integers(0, 2**32), st.lists(st.sampled_from(OPERATIONS), max_size=10))
    def follow(seed, operations):
        run = Run(kind, sampler, seed, times)
        for operation in [*operations, *run.rng.choice(OPERATIONS, 40)]:
            getattr(run, operation)()
            run.check()

    follow()


@every()
def test_every_storage_and_sampler(kind, sampler, strict):
    follow_the_model(kind, sampler)


@pytest.mark.parametrize(
    ("kind", "sampler"),
    [
        (Items(1), "rank"),
        (Items(1), "stored"),
        (Transitions("next_step", False, n_step=2, stack=2, padding="repeat", rows=7), "stored"),
        (Transitions("next_step", False, n_step=1, stack=None, rows=2), "uniform"),
        (Transitions("same_step", False, n_step=3, stack=4, rows=7), "proportional"),
        (Transitions("same_step", True, n_step=1, stack=None, rows=3), "rank"),
        (Sequences(4, 1, within=True, rows=7), "proportional"),
        (Sequences(2, 3, episodes=False, rows=6), "uniform"),
        (Sequences(6, 3, rows=6), "stored"),
        (Sequences(1, 1, rows=1), "distinct"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_small_rings_with_single_steps_and_rollouts_longer_than_the_ring(kind, sampler):
    follow_the_model(kind, SAMPLERS[sampler], times=(1, 1, 1, 1, 11))


@every(samplers=["distinct", "stored", "rank"])
@pytest.mark.slow
def test_with_x64(kind, sampler, strict):
    with jax.enable_x64():
        follow_the_model(kind, sampler, examples=2)
