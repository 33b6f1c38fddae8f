"""Every storage and sampler, small, with random inputs and the matching model."""

import dataclasses

import numpy as np
import pytest

import jaxreplay as jr
from tests.support import model

ENVS = 2

SAMPLERS = {
    "uniform": jr.Uniform(),
    "distinct": jr.Uniform(replace=False),
    "proportional": jr.Proportional(alpha=0.6, epsilon=0.01),
    "stored": jr.Proportional(alpha=1.0, epsilon=0.0, new_priority="stored"),
    "rank": jr.RankBased(alpha=0.7),
    "segments": jr.RankBased(alpha=0.7, segments=4),
}
MAIN_SAMPLERS = ["uniform", "proportional", "rank"]


def _ids(rng, shape):
    return rng.integers(1, 2**31 - 1, shape, np.int32)


class Kind:
    def add(self, buffer, steps, **options):
        return jr.add(buffer, steps, **options)


@dataclasses.dataclass(frozen=True)
class Items(Kind):
    capacity: int = 11

    def make(self, sampler, capacity=None):
        example = {"id": np.int32(0), "x": np.zeros(2, np.float32)}
        return jr.item_buffer(example, capacity or self.capacity, sampler=sampler)

    def model(self):
        return model.Items(self.capacity)

    def inputs(self, rng, shape):
        return {"id": _ids(rng, shape), "x": rng.normal(size=(*shape, 2)).astype(np.float32)}

    def ids(self, data):
        return data["id"]


@dataclasses.dataclass(frozen=True)
class Transitions(Kind):
    autoreset: str = "same_step"
    final_obs: bool = True
    n_step: int = 3
    stack: int | None = 3
    padding: str = "zero"
    rows: int = 9

    def make(self, sampler, capacity=None):
        return jr.transition_buffer(
            self.inputs(np.random.default_rng(0), ()),
            capacity or self.rows * ENVS,
            num_envs=ENVS,
            autoreset=self.autoreset,
            n_step=self.n_step,
            gamma=0.5,
            frame_stack=self.stack,
            padding=self.padding,
            sampler=sampler,
        )

    def model(self):
        settings = self.autoreset, self.n_step, 0.5, self.stack, self.padding
        return model.Transitions(self.rows, ENVS, *settings)

    def inputs(self, rng, shape):
        return jr.Step(
            obs=_ids(rng, shape),
            action=_ids(rng, shape),
            reward=np.float32(rng.normal(size=shape)),
            terminated=rng.random(shape) < 0.12,
            truncated=rng.random(shape) < 0.15,
            final_obs=_ids(rng, shape) if self.final_obs else None,
            extras={"x": rng.normal(size=(*shape, 2)).astype(np.float32)},
            discount=rng.choice(np.float32([1, 1, 1, 0, -1]), shape),
        )

    def ids(self, data):
        return data.obs if self.stack is None else data.obs[..., -1]


@dataclasses.dataclass(frozen=True)
class Sequences(Kind):
    length: int = 3
    period: int = 2
    episodes: bool = True
    within: bool = False
    rows: int = 10

    def make(self, sampler, capacity=None):
        return jr.sequence_buffer(
            {"id": np.int32(0), "done": False, "x": np.zeros(2, np.float32)},
            capacity or self.rows * ENVS,
            num_envs=ENVS,
            length=self.length,
            period=self.period,
            episode_end="done" if self.episodes else None,
            within_episode=self.within,
            sampler=sampler,
        )

    def model(self):
        settings = self.length, self.period, self.episodes, self.within
        return model.Sequences(self.rows, ENVS, *settings)

    def inputs(self, rng, shape):
        return {**Items().inputs(rng, shape), "done": rng.random(shape) < 0.2}

    def ids(self, data):
        return data["id"][..., 0]


class Mixed(Items):
    """Odd ids go to one pool and even ids to the other."""

    def make(self, sampler, capacity=None):
        pools = {name: Items().make(sampler, capacity) for name in ("odd", "even")}
        return jr.mixture(pools, {"odd": 0.75, "even": 0.25})

    def add(self, buffer, steps, mask=True, **options):
        odd = steps["id"] % 2 == 1
        buffer = jr.add(buffer, steps, pool="odd", mask=mask & odd, **options)
        return jr.add(buffer, steps, pool="even", mask=mask & ~odd, **options)


STORAGES = {"items": Items(), "transitions": Transitions(), "sequences": Sequences()}
KINDS = {**STORAGES, "mixture": Mixed()}


def pair(kind, sampler, *more):
    """Test parameters. Each storage and each sampler is in a pair that is not marked slow."""
    quick = kind == "items" or (kind, sampler) in _QUICK
    name = "-".join(getattr(x, "__name__", str(x)) for x in (kind, sampler, *more))
    marks = () if quick else pytest.mark.slow
    return pytest.param(KINDS[kind], SAMPLERS[sampler], *more, id=name, marks=marks)


_QUICK = {("transitions", "proportional"), ("sequences", "uniform"), ("mixture", "proportional")}


def every(storages=STORAGES, samplers=SAMPLERS):
    """Parametrize a test over `kind` and `sampler`."""
    pairs = [pair(kind, sampler) for kind in storages for sampler in samplers]
    return pytest.mark.parametrize(("kind", "sampler"), pairs)


def filled(kind, buffer, seed=0, adds=4, envs=ENVS):
    """`buffer` after a few rollouts with random priorities."""
    rng = np.random.default_rng(seed)
    for _ in range(adds):
        priority = rng.uniform(0.2, 3, (3, envs)).astype(np.float32)
        steps = kind.inputs(rng, (3, envs))
        buffer = kind.add(buffer, steps, priority=priority, mask=np.ones((3, envs), bool))
    return buffer
