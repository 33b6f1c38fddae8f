"""Whole steps in the shapes of real agents: add, sample, and update any priorities.

The shapes come from those agents' configurations, but some buffers are smaller, to fit a laptop.
Each step gives out its whole batch, as a learner would get it. flashbax gets the glue for returns
and stacks that a careful user would write, and is spared truncations.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreplay
from benchmarks.common import peers
from benchmarks.common.peers import ALPHA, BETA
from benchmarks.common.timing import Contender, scanned
from benchmarks.compilers.programs import Program

GAMMA = 0.99


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def pixels(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.uint8)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def flags(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, bool)


def random(example: Any, *axes: int) -> Any:
    rng = np.random.default_rng(0)

    def leaf(x: Any) -> np.ndarray:
        if x.dtype == bool:
            return np.asarray(rng.random(axes + x.shape) < 0.005)
        return rng.integers(256, size=axes + x.shape, dtype=np.uint8).astype(x.dtype)

    return jax.tree.map(leaf, example)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agent:
    title: str
    example: Any  # one step of one environment
    envs: int
    rows: int  # of each environment
    time: int = 1  # steps in one add
    batch: int
    members: int | None = None  # of a vmap
    steps: int = 200  # in one timed scan

    def ours(self) -> Program:
        raise NotImplementedError

    def flashbax(self, device: str) -> Program:
        raise NotImplementedError

    @property
    def devices(self) -> tuple[str, ...]:
        """flashbax's settings that differ."""
        return ("gpu",)

    def _ours(self, make: Callable[[], jaxreplay.Buffer]) -> Program:
        def step(buffer: jaxreplay.Buffer, new: Any, key: Array) -> Any:
            buffer = buffer.add(new)
            batch = buffer.sample(key, self.batch, beta=BETA)
            if not getattr(self, "prioritized", False):
                return buffer, batch.data
            buffer = buffer.update_priorities(batch.index, _error(batch.data))
            return buffer, (batch.data, batch.weight)

        return Program(step, make, random(self.example, self.time, self.envs), jaxreplay.add)

    def _theirs(self, buffer: Any, glue: Callable[[Any], Any] = lambda x: x) -> Program:
        def add(state: Any, new: Any) -> Any:
            return buffer.add(state, jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), new))

        def step(state: Any, new: Any, key: Array) -> Any:
            state = add(state, new)
            batch = buffer.sample(state, key)
            data = glue(batch.experience)
            if not hasattr(buffer, "set_priorities"):
                return state, data
            priorities = peers.flashbax_priorities(_error(data))
            state = buffer.set_priorities(state, batch.indices, priorities)
            return state, (data, peers.flashbax_weights(batch.probabilities))

        make = functools.partial(buffer.init, jax.tree.map(jnp.zeros_like, self.example))
        return Program(step, make, random(self.example, self.time, self.envs), add)

    def _trajectory_options(self, length: int) -> dict[str, int]:
        sizes = {"add_batch_size": self.envs, "max_length_time_axis": self.rows}
        lengths = {"sample_sequence_length": length, "min_length_time_axis": length}
        return sizes | lengths | {"sample_batch_size": self.batch, "period": 1}

    def contender(self, program: Program, compiles: int) -> Contender:
        state, add = jax.jit(program.make)(), jax.jit(program.add, donate_argnums=0)
        chunk = jax.device_put(random(self.example, time := -(-self.rows // 16), self.envs))
        for _ in range(0, self.rows + time, time):
            state = add(state, chunk)
        step, lead = program.step, (4,)
        if members := self.members:
            # A state that is made inside a vmap has shared cursors. That spares flashbax copies.
            is_ours, lead = isinstance(state, jaxreplay.Buffer), (4, members)
            axes = 0 if is_ours else state.replace(experience=0, current_index=None, is_full=None)
            state = jax.vmap(lambda _: state, out_axes=axes)(jnp.arange(members))

            def step(state: Any, new: Any, key: Array) -> Any:
                each = jax.vmap(program.step, (axes, 0, 0), (axes, 0))
                return each(state, new, jax.random.split(key, members))

        inputs = random(self.example, *lead, self.time, self.envs)
        return scanned(step, state, inputs, self.steps, compiles)

    def field(self, compiles: int = 3) -> dict[str, Contender]:
        programs = {f"flashbax ({x})": self.flashbax(x) for x in self.devices}
        return {
            k: self.contender(x, compiles) for k, x in ({"ours": self.ours()} | programs).items()
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transitions(Agent):
    n_step: int = 1
    stack: int | None = None
    prioritized: bool = False

    @property
    def devices(self) -> tuple[str, ...]:
        return peers.FLASHBAX_DEVICES if self.prioritized else super().devices

    def ours(self) -> Program:
        sampler = jaxreplay.Proportional(ALPHA) if self.prioritized else jaxreplay.Uniform()
        options: Any = {"n_step": self.n_step, "frame_stack": self.stack, "sampler": sampler}
        options |= {"num_envs": self.envs, "autoreset": "same_step", "gamma": GAMMA}
        capacity = self.envs * self.rows
        return self._ours(lambda: jaxreplay.transition_buffer(self.example, capacity, **options))

    def flashbax(self, device: str) -> Program:
        options = self._trajectory_options((self.stack or 1) + self.n_step)
        if not self.prioritized:
            return self._theirs(flashbax.make_trajectory_buffer(**options), self._glue)
        make = flashbax.make_prioritised_trajectory_buffer
        return self._theirs(peers.prioritized_flashbax(make, device, **options), self._glue)

    def _glue(self, window: jaxreplay.Step) -> jaxreplay.Transition:
        done, now = window.terminated, (self.stack or 1) - 1
        episode = jnp.cumsum(done, 1) - done
        running = episode[:, now:] == episode[:, now, None]

        def observed(last: int) -> Array:
            if self.stack is None:
                return window.obs[:, last]
            same = episode[:, last - now : last + 1] == episode[:, last, None]
            same = same.reshape(same.shape + (1,) * (window.obs.ndim - 2))
            return jnp.moveaxis(window.obs[:, last - now : last + 1] * same, 1, -1)

        reward = (
            window.reward[:, now:-1] * running[:, :-1] * GAMMA ** jnp.arange(self.n_step)
        ).sum(1)
        discount, action = running[:, -1] * GAMMA**self.n_step, window.action[:, now]
        obs, next_obs = observed(now), observed(now + self.n_step)
        return jaxreplay.Transition(obs, action, reward, discount, next_obs, None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Windows(Agent):
    length: int

    def ours(self) -> Program:
        options = {"num_envs": self.envs, "length": self.length}
        capacity = self.envs * self.rows
        return self._ours(lambda: jaxreplay.sequence_buffer(self.example, capacity, **options))

    def flashbax(self, device: str) -> Program:
        return self._theirs(
            flashbax.make_trajectory_buffer(**self._trajectory_options(self.length))
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Episodes(Agent):
    """An item is a whole episode. The agent gives flashbax windows of one such."""

    def ours(self) -> Program:
        return self._ours(lambda: jaxreplay.item_buffer(self.example, self.envs * self.rows))

    def flashbax(self, device: str) -> Program:
        with warnings.catch_warnings(action="ignore"):
            return self._theirs(flashbax.make_trajectory_buffer(**self._trajectory_options(1)))


def _error(t: jaxreplay.Transition) -> Array:
    obs, next_obs = (x[(slice(None), *[0] * (x.ndim - 1))] / 255 for x in (t.obs, t.next_obs))
    return t.reward + t.discount * next_obs - obs


def _step(obs: Any, action: Any) -> jaxreplay.Step:
    return jaxreplay.Step(obs, action, floats(), flags(), None)


_VIEW = {"view": floats(4, 70), "legal": flags(4, 5), "count": integers(4)}
_MAVA = {"obs": _VIEW, "next_obs": _VIEW, "action": integers(4), "reward": floats(4)}
_MAVA |= {"terminal": flags(1), "done": flags(1)}
_MEMBER = {"obs": floats(26, 18), "legal": floats(26, 5), "action": integers(26)}
_MEMBER |= {"reward": floats(26), "done": flags(26)}
_TEAM = {"all": {"obs": floats(26, 54), "reward": floats(26), "done": flags(26)}}
_TEAM |= {f"agent {i}": _MEMBER for i in range(3)}
_DREAMER = {"image": pixels(64, 64, 3), "action": integers(), "reward": floats()}
_DREAMER |= dict.fromkeys(("is_first", "is_last", "is_terminal"), flags())

# fmt: off
AGENTS: dict[str, Agent] = {
    "purejaxrl": Transitions(
        title="purejaxrl's DQN", example=_step(floats(4), integers()), envs=10, rows=1000,
        batch=128),
    "seeds": Transitions(
        title="A sweep over 4 seeds", example=_step(floats(128), integers()), envs=16, rows=500,
        batch=64, members=4),
    "fasttd3": Transitions(
        title="FastTD3", example=_step(floats(170), floats(21)), envs=1024, rows=40, batch=32_768,
        steps=5),
    "rainbow": Transitions(
        title="Stoix's Rainbow", example=_step(floats(4), integers()), envs=1024, rows=976, time=4,
        batch=512, n_step=5, prioritized=True, steps=50),
    "mava": Windows(
        title="Mava's recurrent IQL", example=_MAVA, envs=16, rows=1000, time=2, batch=32,
        length=32, members=2, steps=20),
    "jaxmarl": Episodes(title="JaxMARL's teams", example=_TEAM, envs=8, rows=625, batch=32),
    "atari": Transitions(
        title="Atari stacks", example=_step(pixels(84, 84), integers()), envs=1, rows=100_000,
        time=4, batch=32, n_step=3, stack=4, prioritized=True, steps=50),
    "drq": Transitions(
        title="DrQ's colour stacks", example=_step(pixels(84, 84, 3), floats(12)), envs=1,
        rows=20_000, batch=256, n_step=3, stack=3, steps=4),
    "dreamer": Windows(
        title="Dreamer's image windows", example=_DREAMER, envs=16, rows=2000, batch=16, length=65,
        steps=10),
}
# fmt: on
