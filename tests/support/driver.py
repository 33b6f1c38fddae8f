"""Drives a buffer and its naive model through random operations, and compares them after each.

It uses only what `kind.make` returns, one eager call at a time, and always goes on with the result
of a write. So a mutable front end needs only an adapter whose writes return the adapter itself.
"""

import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jaxreplay as jr
from tests.support.checks import assert_close
from tests.support.draws import row
from tests.support.kinds import ENVS, Items, Sequences, Transitions
from tests.support.model import Model, id_of, zeros_like
from tests.support.operations import reward_fn, terminal_fn

PRIORITIES = np.float32([0, 0.5, 0.5, -0.5, 1, 2, -2, 2.7, 7, np.nan, np.inf])
BATCH = 8
# Every index has this many rows, since each shape is another program to compile. It is more than
# any buffer here holds.
ROWS = 48
READS = ["get", "epoch", "age", "index_of", "contents", "stats", "index_at", "states"]
EPISODE_READS = ["ahead", "hindsight", "episode_starts", "around", "shift"]
# No sampler takes part in these, beyond a `get`. Each is a program to compile for every buffer.
STORAGE_ONLY = ["age", "index_of", "index_at", "contents", *EPISODE_READS]
STORAGE_ONLY += ["rewrite", "accumulate", "write_back", "map_data"]


def stack(trees):
    return jax.tree.map(lambda *xs: np.array(xs), *trees)


def operations_of(kind, sampler):
    """The names of the methods of `Run` that `kind` supports, repeated by how often to call."""
    storage = kind.storage
    model = Model([storage.model()], sampler)
    names = (
        ["add"] * 7
        + ["update"] * 4
        + ["clear", "keep", "rewrite", "accumulate", "map_data", *READS * 2]
    )
    names += ["alpha"] * (not model.is_custom)
    names += ["retune"] * 2 * isinstance(sampler, jr.Recent | jr.Blend | jr.Custom)
    has_ages = kind.shards == 1 and getattr(storage, "evict", "oldest") == "oldest"
    names = [x for x in names if {"index_at": has_ages, "states": model.is_custom}.get(x, True)]
    if isinstance(storage, Items):
        names += ["pop"] * (kind.shards == 1 and storage.evict == "oldest")
    elif isinstance(storage, Sequences):
        names += ["write_back", "add_to_some", "shift"] + [
            "end",
            *["episode_starts"] * 3,
        ] * storage.episodes
    else:
        names += (
            ["end", "add_to_some"] + ["ahead", "around"] * 3 + ["hindsight"] * 3 * storage.goals
        )
    return names + ["shares", "clear_pool"] * (len(kind.pools) > 1)


@functools.partial(jax.jit, static_argnames=("strategy", "terminal_fn", "n_step"))
def relabel(buffer, batch, key, **options):
    return jr.hindsight(buffer, batch, key, reward_fn, **options)


def remap(steps, scale):
    """New values that depend on the old ones, and on the whole stack of frames."""
    if isinstance(steps, dict):
        return {"x": steps["x"] * scale + 1}
    ids = steps.obs["id"] if isinstance(steps.obs, dict) else steps.obs
    frames = (ids % 8).reshape(*np.shape(steps.action), -1).sum(-1).astype(np.float32)
    return {
        "extras": {"x": steps.extras["x"] * scale + frames[..., None]},
        "action": steps.action // 2,
    }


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
        self.drawn = []  # (index, id) of rows old and new
        self.turns = itertools.cycle(range(kind.shards))  # in which shards take masked items
        self.check()

    # Operations

    def add_to_some(self):
        self.add(envs=self.rng.permutation(self.kind.envs)[1:])

    def add(self, **options):
        envs = options.get("envs", range(self.kind.envs))
        shape = (self.rng.choice(self.times), len(envs))
        steps, mask = self.kind.inputs(self.rng, shape), self.rng.random(shape) < 0.85
        priority = self.rng.choice(PRIORITIES, shape)
        self.buffer = self.kind.add(self.buffer, steps, priority=priority, mask=mask, **options)
        for pool, model in self.models.items():
            kept = map(tuple, np.argwhere(mask & self.kind.goes_to(pool, steps)))
            rows = [
                (*divmod(envs[at[1]], ENVS), row(steps, at), float(priority[at])) for at in kept
            ]
            if isinstance(self.kind.storage, Items):
                rows = [(next(self.turns), *rest) for _, *rest in rows]
            model.add(rows, mask.size)
            if getattr(self.kind.storage, "evict", "oldest") != "oldest":
                model.keep_only(self.survivors(model))

    def survivors(self, model):
        """The items that outlast an add. A reservoir may keep any, so long as it keeps enough."""
        capacity, kept = self.kind.storage.capacity, set()
        for storage in model.storages:
            ids = list(storage.examples())
            if storage.evict == "reservoir":
                chosen = set(ids) & set(self.kind.ids(self.everything().data).tolist())
                assert len(chosen) == min(len(ids), capacity)
            elif storage.evict == "lowest":
                scores = {id: x.data["score"] for id, x in storage.examples().items()}
                chosen = sorted(
                    ids, key=lambda id: (1, scores[id]) if scores[id] == scores[id] else (0, 0)
                )[-capacity:]
            else:
                chosen = sorted(ids, key=model.standing)[-capacity:]
            kept.update(chosen)
        return kept

    def update(self):
        index, ids = self.pick()
        priorities, mask = self.rng.choice(PRIORITIES, ROWS), self.rng.random(ROWS) < 0.8
        self.buffer = self.buffer.update_priorities(index, priorities, mask=mask)
        for model in self.models.values():
            model.update(np.array(ids)[mask].tolist(), priorities[mask].tolist())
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

    def retune(self):
        model, options = next(iter(self.models.values())), {}
        if model.count is not None:
            options["count"] = self.choose([1, 2, 5, 100])
        if model.is_custom:
            options["params"] = self.choose([0.5, 2.0, 3.0])
        if len(model.members) > 1:
            options["shares"] = self.choose([[1.0, 0.0, 1.0], [0.0, 2.0, 1.0], [3.0, 1.0, 0.0]])[
                : len(model.members)
            ]
        self.buffer = self.buffer.with_sampler(**options)
        for model in self.models.values():
            model.count, model.shares = options.get("count"), options.get("shares", model.shares)
            if model.is_custom:
                model.with_params(options["params"])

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
        self.buffer = self.buffer.end_episodes(where=where, final_obs=final_obs, pool=pool)
        for env in np.flatnonzero(where):
            self.models[pool].storages[env // ENVS].end(env % ENVS, row(final_obs, env))
        self.models[pool].refresh()

    def write_back(self):
        index, ids = self.pick()
        x = self.kind.inputs(self.rng, (ROWS, self.kind.storage.length))["x"]
        self.buffer = self.buffer.update_data(index, {"x": x})
        self.overwrite(ids, {"x": x}, np.ones(x.shape[:2], bool))

    def accumulate(self):
        self.rewrite("sum")

    def rewrite(self, combine="last"):
        index, ids = self.pick()
        storage = self.kind.storage
        shape = (ROWS, storage.length) if isinstance(storage, Sequences) else (ROWS,)
        new, mask = self.kind.inputs(self.rng, shape), self.rng.random(shape) < 0.8
        if isinstance(storage, Transitions):
            values = {"action": new.action, "reward": new.reward, "extras": new.extras}
        else:
            values = {name: new[name] for name in ("x", "score") if name in new}
        if combine == "sum":  # Eighths, so that the order of the additions hardly matters.
            values.pop("action", None)
            values = jax.tree.map(lambda x: np.round(8 * x) / 8, values)
        self.buffer = self.buffer.update_data(index, values, mask=mask, combine=combine)
        if mask.ndim == 1:
            values, mask = row((values, mask), np.s_[:, None])
        self.overwrite(ids, values, mask, combine)

    def map_data(self):
        self.buffer = self.buffer.map_data(remap, np.float32(0.5))
        for storage in (x for model in self.models.values() for x in model.storages):
            storage.map(functools.partial(remap, scale=0.5))
        for model in self.models.values():
            model.refresh()

    def overwrite(self, ids, values, mask, combine="last"):
        """The model's side of a write of `[row, step]` values. In order, so the last row wins."""
        for i, example in self.live(ids):
            for t, stored in enumerate(example.rows):
                if mask[i, t]:
                    step, new = stored["step"], row(values, (i, t))
                    if combine == "sum":
                        old = step if isinstance(step, dict) else vars(step)
                        new = jax.tree.map(np.add, new, {name: old[name] for name in new})
                    stored["step"] = step | new if isinstance(step, dict) else step.replace(**new)
        for model in self.models.values():
            model.refresh()

    def get(self):
        index, ids = self.pick(0.9)
        batch = jax.device_get(self.buffer.get(index))
        assert self.check_rows(batch) == [id if id in self.examples else 0 for id in ids]
        assert_close(batch.probability, np.array([self.probability.get(id, 0.0) for id in ids]))
        assert (batch.weight == batch.valid).all()

    def epoch(self):
        ids = self.check_rows(self.whole_epoch())
        assert sorted(filter(None, ids)) == sorted(self.examples)

    def age(self):
        (index, ids), examples = self.pick(0.9), self.examples
        wanted = [examples[id].age if id in examples else -1 for id in ids]
        assert self.buffer.age(index).tolist() == wanted

    def index_of(self):
        """Slots are the library's business, so they are taken from the rows that it last showed."""
        pool, held = self.choose(self.kind.pools), self.held
        examples, ids = self.models[pool].examples, self.kind.ids(held.data).tolist()
        holder = {s: id for s, id in zip(held.index.slot, ids, strict=True) if id in examples}
        slots = self.rng.permutation(ROWS).astype(np.int32) - 3
        index = self.buffer.index_of(slots, **({} if pool is None else {"pool": pool}))
        wanted = [holder.get(slot, 0) for slot in slots]
        assert self.check_rows(jax.device_get(self.buffer.get(jax.device_get(index)))) == wanted
        assert index.slot.tolist() == np.where(wanted, slots, -1).tolist()

    def index_at(self):
        pool = self.choose(self.kind.pools)
        age, env = self.rng.integers(-1, [[13], [3]], (2, ROWS), np.int32)
        starting = {(x.age, x.env): id for id, x in self.models[pool].examples.items()}
        self.check_index(
            self.buffer.index_at(age, env=env, pool=pool),
            [starting.get(at, 0) for at in zip(age, env, strict=True)],
        )

    def shift(self):
        (index, ids), wanted = self.pick(0.9), [0] * ROWS
        offset = self.rng.integers(-4, 5, ROWS, np.int32)
        for i, x in self.live(ids):
            (own,) = (model.examples for model in self.models.values() if ids[i] in model.examples)
            places = {(y.shard, y.env, y.age): id for id, y in own.items()}
            wanted[i] = places.get((x.shard, x.env, x.age - offset[i]), 0)
        self.check_index(self.buffer.shift(index, offset), wanted)

    def around(self):
        (index, ids), storage = self.pick(0.9), self.kind.storage.model()
        batch = jax.device_get(self.buffer.around(index, 3, before=2))
        found = {(i, j): storage.one_step(x, j - 2) for i, x in self.live(ids) for j in range(5)}
        found = {at: step for at, step in found.items() if step}
        assert list(map(tuple, np.argwhere(batch.in_episode))) == list(found)
        blank = zeros_like(row(batch.data, (0, 0)))
        wanted = stack([found.get(at, blank) for at in np.ndindex(ROWS, 5)])
        assert_close(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch.data), wanted)
        rest = {"data": None, "in_episode": None}
        assert_close(batch.replace(**rest), self.buffer.get(index).replace(**rest))

    def states(self):
        (index, ids), examples = self.pick(0.9), self.examples
        states = {id: x for model in self.models.values() for id, x in model.state.items()}
        wanted = [states[id] if id in examples else {"uses": 0, "error": 0.0} for id in ids]
        assert_close(self.buffer.sampler_state(index), stack(wanted))

    def stats(self):
        priorities = list(self.priority.values()) or [0.0]
        # With an empty shard, the chances are those among the valid rows of a batch.
        chances = np.array([p for p in self.probability.values() if p])
        squares = np.sum((chances / chances.sum()) ** 2) if chances.size else 0
        ages = [self.examples[id].age for id, p in self.probability.items() if p]
        wanted = {
            "size": len(self.examples),
            "added": sum(model.added for model in self.models.values()),
            "rejected_priorities": sum(model.rejected for model in self.models.values()),
            "effective_size": squares and 1 / squares,
            "drawn_age": np.average(ages, weights=chances) if ages else 0,
            "mean_priority": np.mean(priorities),
            "max_priority": max(priorities),
            "default_priority": max(model.default() for model in self.models.values()),
        }
        assert_close(dict(self.buffer.stats()), wanted)

    def contents(self):
        pool = self.choose(self.kind.pools)
        steps, mask = jax.device_get(self.pool(pool).contents())
        assert mask.ndim == (1 if isinstance(self.kind.storage, Items) else 2)
        for shard, storage in enumerate(self.models[pool].storages):
            again = self.kind.storage.model()
            for at in map(tuple, np.argwhere(mask)):
                if self.shard_of(at[-1], mask.shape[-1]) == shard:
                    again.add(at[-1] % ENVS, row(steps, at), None)
            if isinstance(self.kind.storage, Transitions):
                self.check_round_trip(storage, again)
            else:
                for env in range(ENVS):
                    assert_close(*([x["step"] for x in s.held(env)] for s in (again, storage)))

    def episode_starts(self):
        index, ids = self.pick(0.9)
        wanted = np.zeros((ROWS, self.kind.storage.length), bool)
        for i, example in self.live(ids):
            wanted[i] = example.starts
        assert_close(self.buffer.episode_starts(index), wanted)

    def ahead(self):
        (index, ids), storage = self.pick(0.9), self.kind.storage.model()
        left = np.zeros(ROWS, np.int32)
        for i, example in self.live(ids):
            left[i] = len(example.episode) - 1 - example.t
        assert_close(self.buffer.steps_left(index), left)

        offset = np.int32([self.rng.integers(-1, 4, ROWS), left, left + 1]).T
        batch = jax.device_get(self.buffer.ahead(index, offset))
        steps, later = {}, np.zeros(offset.shape, int)
        for i, example in self.live(ids):
            for j, n in enumerate(offset[i]):
                if step := storage.ahead(example.episode, example.t, n):
                    id = id_of(example.episode[example.t + n]["obs"])
                    steps[i, j], later[i, j] = step, id * (id in self.examples)
        assert list(map(tuple, np.argwhere(batch.valid))) == list(steps)
        blank = zeros_like(row(batch.data, (0, 0)))
        wanted = stack([steps.get(at, blank) for at in np.ndindex(offset.shape)])
        assert_close(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch.data), wanted)
        assert not batch.weight[~batch.valid].any()
        assert ((batch.index.slot >= 0) == (later > 0)).all()
        named = jax.device_get(self.buffer.get(row(batch.index, np.s_[:, 0])))
        assert self.check_rows(named) == later[:, 0].tolist()

    def hindsight(self):
        (index, ids), storage = self.pick(0.9), self.kind.storage.model()
        strategy, terminal, returns = self.choose(
            [("future", terminal_fn, {}), ("final", None, {"gamma": 0.25, "n_step": 2})]
        )
        before = jax.device_get(self.buffer.get(index))
        options = {"strategy": strategy, "terminal_fn": terminal, **returns}
        batch = jax.device_get(relabel(self.kind.pure(self.buffer), before, self.key(), **options))
        assert_close(batch.replace(data=None), before.replace(data=None))
        wanted = [row(before.data, i) for i in range(ROWS)]
        for i, x in self.live(ids):
            wanted[i] = storage.transition(x.episode, x.t, **returns)
            if (goal := batch.data.obs["desired_goal"][i]) > 0:  # stored goals are negative
                reached = [stored["obs"]["achieved_goal"] for stored in x.episode[x.t + 1 :]]
                assert goal in (reached if strategy == "future" else reached[-1:])
                wanted[i] = storage.relabelled(x.episode, x.t, goal, reward_fn, terminal, **returns)
        assert_close(batch.data, stack(wanted))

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

    def pick(self, share=0.2):
        """An index, and its ids. That share of its rows are held now or were drawn lately, so some
        are stale or repeated. The others are invalid.
        """
        ids = self.kind.ids(self.held.data).tolist()
        held = [(row(self.held.index, i), ids[i]) for i in np.flatnonzero(self.held.valid)]
        known, invalid = (
            self.drawn[-5 * BATCH :] + held,
            (self.drawn[0][0].replace(slot=np.int32(-1)), 0),
        )
        rows = [self.choose(known) if self.rng.random() < share else invalid for _ in range(ROWS)]
        indices, ids = zip(*rows, strict=True)
        return stack(indices), ids

    def shard_of(self, position, rows):
        return position * self.kind.shards // rows

    def everything(self):
        """In order of priority, unless the buffer is sharded and so has no `top`."""
        return self.whole_epoch() if self.kind.shards > 1 else jax.device_get(self.buffer.top(ROWS))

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
        assert self.buffer.added == sum(model.added for model in self.models.values())
        self.held = held = self.everything()
        ids = self.check_rows(held)
        assert sorted(filter(None, ids)) == sorted(examples)
        priorities = [priority.get(id, 0.0) for id in ids]
        assert_close(self.buffer.priorities(held.index), np.array(priorities))
        assert held.valid.tolist() == [i < len(examples) for i in range(ROWS)]
        if self.kind.shards == 1:
            assert priorities == sorted(priorities, reverse=True)
        self.probability = dict(zip(ids, held.probability.tolist(), strict=True))

        parts = [
            (model, [id for id in ids if id in model.examples and examples[id].shard == shard])
            for model in self.models.values()
            for shard in range(self.kind.shards)
        ]
        shares = self.rows_by_part([np.count_nonzero(x.probabilities(own)) for x, own in parts], 1)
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
        returns = {}
        if isinstance(self.kind.storage, Transitions):
            n_step = np.int32(self.rng.integers(self.kind.storage.n_step) + 1)
            returns = {"n_step": n_step, "gamma": self.choose([0.0, 0.5, 0.9])}
        batch = self.buffer.sample(self.key(), BATCH, beta=0.5, normalize=self.normalize, **returns)
        batch = jax.device_get(batch)
        ids = self.check_rows(batch, **returns)
        for i, id in enumerate(ids):
            self.drawn.append((row(batch.index, i), id))
            assert not id or self.examples[id].shard == self.shard_of(i, BATCH)
        ids = [id for id in ids if id]
        if distinct := getattr(self.sampler, "replace", True) is False:
            assert len(set(ids)) == len(ids)

        baselines, probability, weight = {}, {}, {}
        for model in self.models.values():
            baselines |= model.baselines(
                [[*law] for law in laws if law.keys() <= model.examples.keys()]
            )
        laws = [{id: within for id, within in law.items() if within} for law in laws]
        drawable = list(map(len, laws))
        # The rows that one buffer with the examples of all shards would fill
        whole = min(sum(drawable), BATCH) if distinct else BATCH
        for law, rows in zip(laws, self.rows_by_part(drawable, BATCH), strict=True):
            assert sum(id in law for id in ids) == rows
            for id, within in law.items() if rows else ():
                probability[id] = within * rows / BATCH
                # Weights undo the shards' equal shares of a batch, but never a mixture's shares.
                in_pool = within * rows / whole if self.kind.shards > 1 else within
                weight[id] = (baselines[id] / in_pool) ** 0.5
        rivals = {None: [], "batch": ids, "buffer": weight}[self.normalize]
        divisor = max((weight[id] for id in rivals), default=1)
        assert_close(batch.probability[batch.valid], np.array([probability[id] for id in ids]))
        assert_close(batch.weight[batch.valid], np.array([weight[id] / divisor for id in ids]))

    def check_rows(self, batch, **returns):
        """Checks that each row is an example of the model's or is blank, and returns their ids."""
        ids, examples = self.kind.ids(batch.data).tolist(), self.examples
        rows = batch.data, batch.in_episode
        blank = row((rows, batch.weight, batch.probability), ~batch.valid)
        assert not any(leaf.any() for leaf in jax.tree.leaves(blank))
        if valid := [ids[i] for i in np.flatnonzero(batch.valid)]:
            wanted = [(examples[id].data, examples[id].in_episode) for id in valid]
            if returns:
                redo = functools.partial(self.kind.storage.model().transition, **returns)
                wanted = [(redo(examples[id].episode, examples[id].t), None) for id in valid]
            assert_close(row(rows, batch.valid), stack(wanted))
        for i in np.flatnonzero(batch.valid):
            pool = self.kind.pools[0 if batch.index.pool is None else batch.index.pool[i]]
            assert ids[i] in self.models[pool].examples
        return ids

    def check_index(self, index, ids):
        assert (np.asarray(index.slot) >= 0).tolist() == [id > 0 for id in ids]
        assert self.check_rows(jax.device_get(self.buffer.get(jax.device_get(index)))) == ids

    def check_round_trip(self, storage, again):
        """`again`, a model that was given `contents()`, has the transitions of `storage`."""
        before, after = storage.examples(), again.examples()
        if not storage.flagless_end:
            assert before.keys() <= after.keys()
        if storage.stack is None:  # else the oldest steps, whose past is gone, become drawable
            assert after.keys() <= before.keys()
        for id in before.keys() & after.keys():
            assert_close(after[id].data, before[id].data)


def follow_the_model(kind, sampler, *, examples=5, without=(), **options):
    """Run `examples` random programs of the operations that `kind` supports."""
    names = [name for name in operations_of(kind, sampler) if name not in without]

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.integers(0, 2**32), st.lists(st.sampled_from(names), max_size=10))
    def follow(seed, first):
        run = Run(kind, sampler, seed, **options)
        # Every operation comes at least twice.
        for operation in [*first, *run.rng.permutation(2 * names)]:
            getattr(run, operation)()
            if operation not in READS + EPISODE_READS:
                run.check()

    follow()
