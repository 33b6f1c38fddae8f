"""Every storage and sampler, small, with random inputs and the matching model."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from tests.support import model
from tests.support.meshes import make_mesh, sharded

ENVS = 2


def _where(condition, x, y):
    return (jnp if isinstance(condition, jax.Array) else np).where(condition, x, y)


# A negative error can make the mass 0, or faulty.
FOUR_USES = jr.Custom(
    init=lambda priority: {"uses": np.int32(0), "error": priority},
    update=lambda state, priority, count: {"uses": state["uses"] + count, "error": priority},
    mass=lambda state, params: _where(state["uses"] < 4, state["error"] + params, 0.0),
    params=np.float32(0.5),
)
SAMPLERS = {
    "uniform": jr.Uniform(),
    "distinct": jr.Uniform(replace=False),
    "proportional": jr.Proportional(alpha=0.6, epsilon=0.01),
    "stored": jr.Proportional(alpha=1.0, epsilon=0.0, new_priority="stored"),
    "rank": jr.RankBased(alpha=0.7),
    "segments": jr.RankBased(alpha=0.7, segments=4),
    "recent": jr.Recent(3),
    "custom": FOUR_USES,
    "blend": jr.Blend([(2, jr.Proportional(0.6, 0.01)), (1, jr.Uniform()), (1, jr.Recent(2))]),
    "custom_blend": jr.Blend([(3, FOUR_USES), (1, jr.Recent(2))]),
}
MAIN_SAMPLERS = ["uniform", "proportional", "rank"]


def _ids(rng, shape):
    return rng.integers(1, 2**31 - 1, shape, np.int32)


def _tree(leaf):
    return {"scout": leaf(), "pair": leaf(2)}


# How to make rewards and discounts, given a function from trailing axes to a leaf.
_TEAMS = {
    None: (lambda leaf: leaf(),) * 2,
    "vector": (lambda leaf: leaf(3),) * 2,
    "tree": (_tree, _tree),
    "one_discount": (_tree, lambda leaf: leaf()),
    "no_discount": (_tree, lambda leaf: None),
}


class Kind:
    """A way to build and feed a buffer.

    A storage's kind also has `recipe`, which gives `(constructor, example, capacity, options)`,
    `model`, `inputs`, and `ids`, which tells a batch's examples apart.
    """

    shards = 1
    pools = (None,)

    @property
    def storage(self):
        """The kind of each pool or shard."""
        return self

    @property
    def envs(self):
        """The length of the last batch axis of what is added."""
        return self.shards * ENVS

    def make(self, sampler, capacity=None):
        constructor, example, own_capacity, options = self.recipe()
        return constructor(example, capacity or own_capacity, sampler=sampler, **options)

    def add(self, buffer, steps, **options):
        return buffer.add(steps, **options)

    def pure(self, buffer):
        """What `make` made, as a pytree."""
        return buffer

    def goes_to(self, pool, steps):
        """Which of `steps` that pool is given."""
        return True


@dataclasses.dataclass(frozen=True)
class Items(Kind):
    capacity: int = 11
    evict: str = "oldest"

    def recipe(self):
        key = jax.random.key(1) if self.evict == "reservoir" else None
        options = {"evict": self.evict, "key": key} | (
            {"by": "score"} if self.evict == "lowest" else {}
        )
        return (
            jr.item_buffer,
            Items.inputs(self, np.random.default_rng(0), ()),
            self.capacity,
            options,
        )

    def model(self):
        return model.Items(self.capacity, self.evict)

    def inputs(self, rng, shape):
        items = {"id": _ids(rng, shape), "x": rng.normal(size=(*shape, 2)).astype(np.float32)}
        if self.evict == "lowest":
            items["score"] = rng.choice(np.float32([-np.inf, -3, -1, -0.0, 0, 2, 5, np.nan]), shape)
        return items

    def ids(self, data):
        return data["id"]

    def input_ids(self, steps):
        return steps["id"]


@dataclasses.dataclass(frozen=True)
class Transitions(Kind):
    autoreset: str = "same_step"
    final_obs: bool = True
    n_step: int = 3
    stack: int | None = 3
    padding: str = "zero"
    rows: int = 9
    keep_final_obs: bool = False
    truncates: bool = True  # whether steps have that flag
    goals: bool = False  # whether observations are dicts with goals
    agents: str | None = None  # a key of `_TEAMS`

    def recipe(self):
        options = {
            "num_envs": ENVS,
            "autoreset": self.autoreset,
            "n_step": self.n_step,
            "gamma": 0.5,
            "frame_stack": {"id": self.stack} if self.goals and self.stack else self.stack,
            "padding": self.padding,
            "keep_final_obs": self.keep_final_obs,
        }
        example = self.inputs(np.random.default_rng(0), ())
        return jr.transition_buffer, example, self.rows * ENVS, options

    def model(self):
        settings = self.autoreset, self.n_step, 0.5, self.stack, self.padding
        return model.Transitions(self.rows, ENVS, *settings, self.keep_final_obs)

    def inputs(self, rng, shape):
        def observation():
            ids = _ids(rng, shape)
            if not self.goals:
                return ids
            return {"id": ids, "achieved_goal": ids, "desired_goal": -_ids(rng, shape)}

        def reward(*axes):
            return np.float32(rng.normal(size=(*shape, *axes)))

        def discount(*axes):
            return rng.choice(np.float32([1, 1, 1, 0, -1]), (*shape, *axes))

        rewards, discounts = _TEAMS[self.agents]
        return jr.Step(
            obs=observation(),
            action=_ids(rng, shape),
            reward=rewards(reward),
            terminated=rng.random(shape) < 0.12,
            truncated=rng.random(shape) < 0.15 if self.truncates else None,
            final_obs=observation() if self.final_obs else None,
            extras={"x": rng.normal(size=(*shape, 2)).astype(np.float32)},
            discount=discounts(discount),
        )

    def ids(self, data):
        ids = data.obs["id"] if self.goals else data.obs
        return ids if self.stack is None else ids[..., -1]

    def input_ids(self, steps):
        return steps.action


@dataclasses.dataclass(frozen=True)
class Sequences(Kind):
    length: int = 3
    period: int = 2
    episodes: bool = True
    within: bool = False
    rows: int = 10
    align: str = "time"
    priority_from: str = "max"
    autoreset: str | None = None

    def recipe(self):
        options = {
            "num_envs": ENVS,
            "length": self.length,
            "period": self.period,
            "episode_end": "done" if self.episodes else None,
            "within_episode": self.within,
            "align": self.align,
            "priority_from": self.priority_from,
            "autoreset": self.autoreset,
        }
        example = {"id": np.int32(0), "done": False, "x": np.zeros(2, np.float32)}
        return jr.sequence_buffer, example, self.rows * ENVS, options

    def model(self):
        settings = (
            self.length,
            self.period,
            self.episodes,
            self.within,
            self.align,
            self.priority_from,
            self.autoreset,
        )
        return model.Sequences(self.rows, ENVS, *settings)

    def inputs(self, rng, shape):
        return {**Items().inputs(rng, shape), "done": rng.random(shape) < 0.2}

    def ids(self, data):
        return data["id"][..., 0]

    def input_ids(self, steps):
        return steps["id"]


@dataclasses.dataclass(frozen=True)
class Wrapper(Kind):
    """A kind that differs from `inner` in how it is made or fed, such as another front end."""

    inner: Kind = dataclasses.field(default_factory=Items)

    @property
    def storage(self):
        return self.inner.storage

    def inputs(self, rng, shape):
        return self.inner.inputs(rng, shape)

    def ids(self, data):
        return self.inner.ids(data)


class Mixed(Wrapper):
    """Odd ids go to one pool and even ids to the other."""

    pools = ("odd", "even")

    def make(self, sampler, capacity=None):
        pools = {name: self.inner.make(sampler, capacity) for name in self.pools}
        return jr.mixture(pools, {"odd": 0.75, "even": 0.25})

    def add(self, buffer, steps, mask=True, **options):
        for pool in self.pools:
            buffer = jr.add(
                buffer, steps, pool=pool, mask=mask & self.goes_to(pool, steps), **options
            )
        return buffer

    def goes_to(self, pool, steps):
        return self.inner.input_ids(steps) % 2 == int(pool == "odd")


class Sharded(Wrapper):
    """`inner` on each of two devices."""

    shards = 2

    def make(self, sampler, capacity=None):
        return sharded(self.inner, sampler, make_mesh((self.shards,)), capacity)


STORAGES = {"items": Items(), "transitions": Transitions(), "sequences": Sequences()}
KINDS = {**STORAGES, "mixture": Mixed()}
VARIANTS = {
    "reservoir": Items(evict="reservoir"),
    "lowest": Items(evict="lowest_priority"),
    "scored": Items(evict="lowest"),
    "first": Sequences(priority_from="first"),
    "last": Sequences(4, 1, align="episode", priority_from="last"),
    "goals": Transitions("manual", stack=2, keep_final_obs=True, goals=True),
    "team": Transitions("next_step", False, stack=None, keep_final_obs=True, agents="tree"),
    "episodes": Sequences(align="episode"),
    "dummies": Sequences(align="episode", autoreset="next_step"),
}
ALL = {
    "mixture": Mixed(),
    **{
        prefix + name: wrap(kind)
        for prefix, wrap in [("", lambda kind: kind), ("mixed_", Mixed), ("sharded_", Sharded)]
        for name, kind in (STORAGES | VARIANTS).items()
    },
}

# Each storage and wrapper is in one of these pairs. A portable test runs them on every JAX.
_CHOSEN = {
    ("items", "rank"),
    ("items", "distinct"),
    ("transitions", "proportional"),
    ("sequences", "uniform"),
    ("mixture", "proportional"),
    ("sharded_sequences", "stored"),
}
_QUICK = _CHOSEN | {("items", "uniform"), ("items", "proportional"), ("sequences", "custom_blend")}


def pair(kind, sampler, chosen=False, portable=False):
    """Test parameters, marked by how often they run."""
    marks = [] if chosen or (kind, sampler) in _QUICK else [pytest.mark.slow]
    if chosen or (portable and (kind, sampler) in _CHOSEN):
        marks.append(pytest.mark.portable)
    return pytest.param(ALL[kind], SAMPLERS[sampler], id=f"{kind}-{sampler}", marks=marks)


def every(storages=STORAGES, samplers=SAMPLERS, portable=False):
    """Parametrize a test over `kind` and `sampler`."""
    return these(*itertools.product(storages, samplers), portable=portable)


def spread(storages=STORAGES, samplers=SAMPLERS, portable=False):
    """As `every`, with fewer programs: the quick pairs, and each other sampler on one storage."""
    pairs = [x for x in itertools.product(storages, samplers) if x in _QUICK]
    turns = zip(itertools.cycle(reversed(storages)), samplers, strict=False)
    return these(*dict.fromkeys([*pairs, *turns]), portable=portable)


def these(*pairs, portable=False):
    """As `every`, for some pairs. A true third entry makes a pair quick and portable."""
    params = [pair(*names, portable=portable) for names in pairs]
    return pytest.mark.parametrize(("kind", "sampler"), params)


def filled(kind, buffer, seed=0, adds=4, envs=None):
    """`buffer` after a few rollouts with random priorities."""
    rng, shape = np.random.default_rng(seed), (3, envs or kind.envs)
    for _ in range(adds):
        priority = rng.uniform(0.2, 3, shape).astype(np.float32)
        steps = kind.inputs(rng, shape)
        buffer = kind.add(buffer, steps, priority=priority, mask=np.ones(shape, bool))
    return buffer
