"""The static arguments of each constructor, which check themselves.

A field has its argument's name. A field with a default is left out of stored settings while it has
that value. So give a new option the default that keeps today's behaviour, and never change one.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, get_args

from jaxreplay._src.config.samplers import SamplerConfig
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.options import Align, Evict, Padding, Stacks, autoreset_mode
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.inputs.templates import check_final_obs, end_leaves, measured_leaf
from jaxreplay._src.records import Step
from jaxreplay._src.slots import PriorityFrom
from jaxreplay._src.xla.sums import ceil_div


class Reach(NamedTuple):
    """Which rows an example needs, counted from its first. The defaults are those of an item."""

    past: int = 0  # so many earlier rows, or as many as its episode has
    future: int = 0  # so many later rows
    cut: bool = False  # whether the example stops at the end of its episode
    span: int = 1  # how many rows are its own: they give it its priority, and take its new data
    stride: int = 1  # An example can start only at every `stride`-th row.
    gaps: bool = False  # whether a row with all that around it may still start no example
    priority_from: PriorityFrom = "max"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Of one pool, or of a buffer that has none. `capacity` and `num_envs` are those of a shard."""

    example: Spec
    capacity: int
    sampler: SamplerConfig
    shards: int = 1
    axis_name: Any = None  # the mesh's axis; None unless the buffer is sharded

    storage: ClassVar[str]  # "items", "transitions" or "sequences"

    if TYPE_CHECKING:  # Code that has looked at `storage` may read that kind's own fields.

        def __getattr__(self, name: str) -> Any: ...

    def _set(self, **checked: Any) -> None:
        vars(self).update(checked)

    def _check_choices(self, **choices: Any) -> None:
        for name, values in choices.items():
            arguments.choice(getattr(self, name), name, get_args(values) or (True, False))

    @property
    def stored(self) -> Spec:
        """What a row of the table holds."""
        return self.example

    @property
    def reach(self) -> Reach:
        return Reach()

    @property
    def tracks_episodes(self) -> bool:
        return False

    @property
    def lanes(self) -> int:
        """The environments of all shards. The items of a shard count as one."""
        return self.num_envs * self.shards

    @property
    def example_bytes(self) -> int:
        """About how much one row of a batch takes."""
        return self.reach.span * self.example.nbytes

    @functools.cached_property
    def has_priorities(self) -> bool:
        return self.sampler.has_priorities

    @property
    def states(self) -> Spec | None:
        """What a `Custom` sampler keeps for each example."""
        return None if (rule := self.sampler.custom) is None else rule.state

    @functools.cached_property
    def ignores_grouping(self) -> bool:
        """Whether one long add without priorities leaves the very state that its parts would."""
        by_measure = self.evict in ("lowest_priority", "lowest")
        by_stored = self.sampler.option("new_priority") == "stored"
        return not (by_measure or by_stored or self.sampler.uses("RankBased"))

    @classmethod
    def option_fields(cls) -> list[dataclasses.Field[Any]]:
        """The fields that the constructor takes as plain values."""
        apart = "example", "sampler", "shards", "axis_name"
        return [field for field in dataclasses.fields(cls) if field.name not in apart]

    def arguments(self) -> dict[str, Any]:
        """Those values, as the constructor takes them for the whole of a sharded buffer."""
        own = {field.name: getattr(self, field.name) for field in self.option_fields()}
        return own | {x: own[x] * self.shards for x in ("capacity", "num_envs") if x in own}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ItemConfig(Config):
    evict: Evict = "oldest"
    by: str | None = None

    storage = "items"
    num_envs: ClassVar[int] = 1
    autoreset: ClassVar[None] = None

    def __post_init__(self) -> None:
        self._set(capacity=arguments.integer(self.capacity, "capacity"))
        self._check_choices(evict=Evict)
        if (self.by is None) == (self.evict == "lowest"):
            raise ValueError(
                "evict='lowest' needs by, the path of a scalar leaf; no other takes one."
            )
        if self.by is not None:
            self._set(by=self.example.leaves[measured_leaf(self.example, self.by)].path)
        if self.evict == "lowest_priority" and not self.has_priorities:
            raise ValueError(
                "evict='lowest_priority' needs priorities, and this sampler keeps none. To draw "
                "uniformly all the same, pass sampler=jaxreplay.Proportional(alpha=0), or go by a "
                "leaf of the item with evict='lowest'."
            )
        if self.evict != "oldest" and self.sampler.uses("Recent"):
            raise ValueError(
                f"Recent needs evict='oldest'; under {self.evict!r} the items lie in no order of "
                f"age. Mix this buffer with a small one that holds the newest, by "
                f"jaxreplay.mixture."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepConfig(Config):
    """Of a buffer that takes steps from parallel environments."""

    num_envs: int

    evict: ClassVar[Evict] = "oldest"

    def _round_capacity(self, needed: int, purpose: str) -> None:
        """Give each environment the same number of whole slots, and at least `needed` rows."""
        capacity = arguments.integer(self.capacity, "capacity")
        num_envs, stride = arguments.integer(self.num_envs, "num_envs"), self.reach.stride
        rows = ceil_div(capacity, num_envs * stride) * stride
        if rows < needed:
            raise ValueError(
                f"capacity {capacity:,} leaves {rows} rows for each of {num_envs} environments, "
                f"but {purpose} need {needed}. Make it at least {needed * num_envs:,}."
            )
        capacity = arguments.integer(rows * num_envs, "capacity, once rounded up,")
        self._set(capacity=capacity, num_envs=num_envs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransitionConfig(StepConfig):
    autoreset: Any  # an `Autoreset`, once checked
    n_step: int
    frame_stack: Stacks
    padding: Padding
    keep_final_obs: bool = False

    storage = "transitions"

    def __post_init__(self) -> None:
        self._set(autoreset=autoreset_mode(self.autoreset), frame_stack=tuple(self.frame_stack))
        self._check_choices(padding=Padding, keep_final_obs=bool)
        check_final_obs(self.step, self.autoreset, self.keep_final_obs)
        self._set(n_step=arguments.integer(self.n_step, "n_step"))
        needed = self.n_step + self.reach.past + 1
        self._round_capacity(needed, "n_step and the frames of one stack")

    @functools.cached_property
    def step(self) -> Step:
        """The template, with abstract leaves."""
        return self.example.abstract()

    @functools.cached_property
    def stored(self) -> Spec:
        # An n-step return reads many rewards and discounts without the rest of their rows.
        apart = ("reward", "discount") if self.n_step > 1 else ()
        return dataclasses.replace(Spec.of(without_ends(self.step)), apart=apart)

    @property
    def reach(self) -> Reach:
        return Reach(max(k or 1 for k in self.frame_stack) - 1, self.n_step, cut=True, gaps=True)

    @property
    def tracks_episodes(self) -> bool:
        return True

    @property
    def example_bytes(self) -> int:
        return 2 * (self.reach.past + 1) * self.example.nbytes

    def arguments(self) -> dict[str, Any]:
        # The observation's leaves come first in a `Step`.
        paths = (leaf.path[len("obs.") :] for leaf in self.example.leaves)
        stacks = {path: k for path, k in zip(paths, self.frame_stack, strict=False) if k}
        is_same = len(set(self.frame_stack)) == 1
        return super().arguments() | {"frame_stack": self.frame_stack[0] if is_same else stacks}


def without_ends(step: Step) -> Step:
    """What the table holds of a step. The rest shows in the kinds of the rows."""
    return step.replace(terminated=None, truncated=None, final_obs=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceConfig(StepConfig):
    length: int
    period: int
    episode_end: Any  # None, or the paths of the flags that mark a last step
    within_episode: bool
    align: Align = "time"
    priority_from: PriorityFrom = "max"
    autoreset: Any = None  # once checked, "next_step", or None for the modes without dummy steps

    storage = "sequences"

    def __post_init__(self) -> None:
        self._set(**{x: arguments.integer(getattr(self, x), x) for x in ("length", "period")})
        self._check_choices(within_episode=bool, align=Align, priority_from=PriorityFrom)
        has_dummies = self.autoreset is not None and autoreset_mode(self.autoreset) == "next_step"
        self._set(autoreset="next_step" if has_dummies else None)
        for option, is_set in (
            ("within_episode", self.within_episode),
            ("align='episode'", self.align == "episode"),
            ("autoreset='next_step'", has_dummies),
        ):
            if is_set and self.episode_end is None:
                raise ValueError(f"{option} needs episode_end, the leaf that marks a last step.")
        if self.end_leaves is not None:
            self._set(episode_end=tuple(self.example.leaves[i].path for i in self.end_leaves))
        self._round_capacity(self.length, "one window")

    @functools.cached_property
    def end_leaves(self) -> tuple[int, ...] | None:
        """The positions of the leaves that `episode_end` names."""
        return None if self.episode_end is None else end_leaves(self.example, self.episode_end)

    @property
    def reach(self) -> Reach:
        reach = Reach(future=self.length - 1, span=self.length, priority_from=self.priority_from)
        if self.align == "episode":
            return reach._replace(cut=True, gaps=True)
        return reach._replace(stride=self.period, gaps=self.within_episode)

    @property
    def tracks_episodes(self) -> bool:
        return self.episode_end is not None
