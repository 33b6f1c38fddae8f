"""Drives a buffer and its naive model through random operations, and compares them after each.

It uses only what `kind.make` returns, one eager call at a time, and always goes on with the result
of a write. So a mutable front end needs only an adapter whose writes return the adapter itself.
"""

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jaxreplay as jr
from tests.support.checks import assert_close
from tests.support.draws import row
from tests.support.kinds import ENVS, Items, Sequences, Transitions
from tests.support.model import Model

PRIORITIES = np.float32([0, 0.5, 0.5, -0.5, 1, 2, -2, 2.7, 7, np.nan, np.inf])
BATCH = 8
# Every index has this many rows, since each shape is another program to compile. It is more than
# any buffer here holds.
ROWS = 48


def stack(trees):
    return jax.tree.map(lambda *xs: np.array(xs), *trees)


def operations_of(kind):
    """The names of the methods of `Run` that `kind` supports, repeated by how often to call."""
    names = ["add"] * 6 + ["update"] * 4 + ["clear", "keep", "alpha", "get", "epoch"]
    if isinstance(kind.storage, Items):
        names += ["pop"] * (kind.shards == 1)
    elif getattr(kind.storage, "episodes", True):
        names += ["end"]
    names += ["write_back"] * isinstance(kind.storage, Sequences)
    return names + ["shares", "clear_pool"] * (len(kind.pools) > 1)


class Run:
    """A buffer and its model, driven together. A part is one pool or shard, or else the whole."""

    def __init__(self, kind, sampler, seed, times=(3,), normalize=None):
        self.kind, self.sampler, self.times, self.normalize = kind, sampler, times, normalize
        self.rng = np.random.default_rng(seed)
        self.buffer = kind.make(sampler)
        self.models = {
            pool: Model([kind.storage.model() for _ in range(kind.shards)], sampler)
            for pool in kind.pools
        }
        self.pool_shares = (0.75, 0.25)
        self.drawn = [[] for _ in range(kind.shards)]  # (index, id) of rows old and new
        self.check()

    # Operations

    def add(self):
        shape = (self.rng.choice(self.times), self.kind.envs)
        steps, mask = self.kind.inputs(self.rng, shape), self.rng.random(shape) < 0.85
        priority = self.rng.choice(PRIORITIES, shape)
        self.buffer = self.kind.add(self.buffer, steps, priority=priority, mask=mask)
        for pool, model in self.models.items():
            kept = map(tuple, np.argwhere(mask & self.kind.goes_to(pool, steps)))
            model.add([(*divmod(at[1], ENVS), row(steps, at), float(priority[at])) for at in kept])

    def update(self):
        index, ids = self.pick()
        priorities = self.rng.choice(PRIORITIES, ROWS)
        self.buffer = self.buffer.update_priorities(index, priorities)
        for model in self.models.values():
            model.update(ids, priorities.tolist())
        wanted = [self.priority.get(id, 0.0) for id in ids]
        assert_close(self.buffer.priorities(index), np.array(wanted))

    def clear(self):
        self.buffer = self.buffer.clear()
        for model in self.models.values():
            model.clear()

    def keep(self):
        self.buffer = self.buffer.clear(where=False)

    def clear_pool(self):
        pool = self.choose(self.kind.pools)
        self.buffer = self.buffer.clear(pool=pool)
        self.models[pool].clear()

    def alpha(self):
        alpha = self.choose([0.0, 0.5, 1.0])
        self.buffer = self.buffer.with_alpha(alpha)
        for model in self.models.values():
            model.alpha = alpha

    def shares(self):
        self.pool_shares = self.choose([(0.75, 0.25), (0.5, 0.5), (1.0, 0.0), (0.0, 1.0)])
        shares = dict(zip(self.kind.pools, self.pool_shares, strict=True))
        self.buffer = self.buffer.with_shares(shares)

    def pop(self):
        pool = self.choose(self.kind.pools)
        shorter, popped = self.pool(pool).pop(3)
        self.put_back(pool, shorter)
        (storage,) = self.models[pool].storages
        ids = np.asarray(popped.data["id"])[np.asarray(popped.valid)]
        assert ids.tolist() == [item["step"]["id"] for item in storage.items[:3]]
        del storage.items[:3]
        self.models[pool].refresh()

    def end(self):
        pool = self.choose(self.kind.pools)
        where, final_obs = self.rng.random(self.kind.envs) < 0.6, None
        if isinstance(self.kind.storage, Transitions) and self.rng.random() < 0.5:
            final_obs = self.kind.inputs(self.rng, where.shape).obs
        self.put_back(pool, self.pool(pool).end_episodes(where=where, final_obs=final_obs))
        for env in np.flatnonzero(where):
            self.models[pool].storages[env // ENVS].end(env % ENVS, row(final_obs, env))
        self.models[pool].refresh()

    def write_back(self):
        index, ids = self.pick()
        x = self.kind.inputs(self.rng, (ROWS, self.kind.storage.length))["x"]
        self.buffer = self.buffer.update_steps(index, {"x": x})
        for i, example in self.live(ids):
            for t, stored in enumerate(example.rows):
                stored["step"]["x"] = x[i, t]
        for model in self.models.values():
            model.refresh()

    def get(self):
        index, ids = self.pick()
        batch = jax.device_get(self.buffer.get(index))
        assert self.check_rows(batch) == [id if id in self.examples else 0 for id in ids]
        assert_close(batch.probability, np.array([self.probability.get(id, 0.0) for id in ids]))
        assert (batch.weight == batch.valid).all()

    def epoch(self):
        ids = self.check_rows(self.whole_epoch())
        assert sorted(filter(None, ids)) == sorted(self.examples)

    # Helpers

    @property
    def examples(self):
        return {id: x for model in self.models.values() for id, x in model.examples.items()}

    @property
    def priority(self):
        return {id: p for model in self.models.values() for id, p in model.priority.items()}

    def live(self, ids):
        """The position and the example of each id that can still be drawn."""
        examples = self.examples
        return [(i, examples[id]) for i, id in enumerate(ids) if id in examples]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def key(self):
        return jax.random.key(self.rng.integers(2**31))

    def pool(self, name):
        return self.buffer if name is None else self.buffer.pools[name]

    def put_back(self, name, pool):
        self.buffer = pool if name is None else self.buffer.with_pool(name, pool)

    def pick(self):
        """An index of recent draws, some stale or repeated, among invalid rows; and its ids."""
        rows = []
        for drawn in self.drawn:  # each shard's rows go in its own part of the index
            invalid = drawn[0][0].replace(slot=np.int32(-1)), 0
            for _ in range(ROWS // self.kind.shards):
                lately = drawn[-5 * BATCH // self.kind.shards :]
                rows.append(self.choose(lately) if self.rng.random() < 0.2 else invalid)
        indices, ids = zip(*rows, strict=True)
        return stack(indices), ids

    def whole_epoch(self):
        index = jax.device_get(self.buffer.epoch(self.key(), ROWS))
        assert index.slot.shape == (1, ROWS)
        return jax.device_get(self.buffer.get(row(index, 0)))

    def rows_by_part(self, sizes, rows):
        """How many of `rows` each part fills, given how many examples each has."""
        distinct = getattr(self.sampler, "replace", True) is False
        supply = [size if distinct or not size else rows for size in sizes]
        if len(self.kind.pools) == 1:
            return [min(own, rows / len(sizes)) for own in supply]
        pools = zip(supply, supply[::-1], self.pool_shares, strict=True)
        return [min(own, max(share * rows, rows - other)) for own, other, share in pools]

    # Checks

    def check(self):
        examples, priority = self.examples, self.priority
        rejected = sum(model.rejected for model in self.models.values())
        assert (self.buffer.size, self.buffer.rejected_priorities) == (len(examples), rejected)

        in_order = self.kind.shards == 1  # a sharded buffer has no `top`
        self.held = held = jax.device_get(self.buffer.top(ROWS)) if in_order else self.whole_epoch()
        ids = self.check_rows(held)
        assert sorted(filter(None, ids)) == sorted(examples)
        priorities = [priority.get(id, 0.0) for id in ids]
        assert_close(self.buffer.priorities(held.index), np.array(priorities))
        if in_order:
            assert held.valid.tolist() == [i < len(examples) for i in range(ROWS)]
            assert priorities == sorted(priorities, reverse=True)
        self.probability = dict(zip(ids, held.probability.tolist(), strict=True))

        parts = [
            (model, [id for id in ids if id in model.examples and examples[id].shard == shard])
            for model in self.models.values()
            for shard in range(self.kind.shards)
        ]
        shares = self.rows_by_part([len(own) for _, own in parts], 1)
        laws = [self.check_part(*part, share) for part, share in zip(parts, shares, strict=True)]
        self.check_sample(laws)

    def check_part(self, model, ranked, share):
        """Checks a part's probabilities, and returns them as they are within the part."""
        if self.kind.shards > 1:
            ranked = sorted(ranked, key=lambda id: (model.standing(id), self.probability[id]))[::-1]
        if isinstance(self.sampler, jr.RankBased):
            order = [model.standing(id) for id in ranked]
            assert order == sorted(order, reverse=True)
        reported = np.array([self.probability[id] for id in ranked])
        assert reported.sum() == pytest.approx(share, rel=1e-5)
        if getattr(self.sampler, "segments", None) is not None:
            return dict(zip(ranked, reported / share, strict=True))
        law = model.probabilities(ranked)
        assert_close(reported, share * law)
        return dict(zip(ranked, law, strict=True))

    def check_sample(self, laws):
        batch = self.buffer.sample(self.key(), BATCH, beta=0.5, normalize=self.normalize)
        batch = jax.device_get(batch)
        ids = self.check_rows(batch)
        for i, id in enumerate(ids):
            self.drawn[i * self.kind.shards // BATCH].append((row(batch.index, i), id))
        ids = [id for id in ids if id]
        if getattr(self.sampler, "replace", True) is False:
            assert len(set(ids)) == len(ids)

        sizes, probability, weight = [len(law) for law in laws], {}, {}
        for law, rows in zip(laws, self.rows_by_part(sizes, BATCH), strict=True):
            assert sum(id in law for id in ids) == rows
            for id, within in law.items() if rows else ():
                probability[id] = within * rows / BATCH
                # Weights undo the shards' equal shares of a batch, but never a mixture's shares.
                mixed = len(self.kind.pools) > 1
                weight[id] = (len(law) * within if mixed else sum(sizes) * probability[id]) ** -0.5
        rivals = {None: [], "batch": ids, "buffer": weight}[self.normalize]
        divisor = max((weight[id] for id in rivals), default=1)
        assert_close(batch.probability[batch.valid], np.array([probability[id] for id in ids]))
        assert_close(batch.weight[batch.valid], np.array([weight[id] / divisor for id in ids]))

    def check_rows(self, batch):
        """Checks that each row is an example of the model's or is blank, and returns their ids."""
        ids, examples = self.kind.ids(batch.data).tolist(), self.examples
        rows = batch.data, batch.in_episode
        blank = row((rows, batch.weight, batch.probability), ~batch.valid)
        assert not any(leaf.any() for leaf in jax.tree.leaves(blank))
        if valid := [ids[i] for i in np.flatnonzero(batch.valid)]:
            wanted = stack([(examples[id].data, examples[id].in_episode) for id in valid])
            assert_close(row(rows, batch.valid), wanted)
        for i in np.flatnonzero(batch.valid):
            pool = self.kind.pools[0 if batch.index.pool is None else batch.index.pool[i]]
            assert self.models[pool].examples[ids[i]].shard == i * self.kind.shards // len(ids)
        return ids


def follow_the_model(kind, sampler, *, examples=5, operations=None, **options):
    """Run `examples` random programs of `operations`, by default all that `kind` supports."""
    names = operations or operations_of(kind)

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.integers(0, 2**32), st.lists(st.sampled_from(names), max_size=10))
    def follow(seed, first):
        run = Run(kind, sampler, seed, **options)
        # Every operation comes at least twice.
        for operation in [*first, *run.rng.permutation(2 * names)]:
            getattr(run, operation)()
            run.check()

    follow()
