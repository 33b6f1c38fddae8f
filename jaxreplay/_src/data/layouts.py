"""How each library's files differ, as a table of facts. `reader.py` acts on them.

A column's *role* is what it means, whatever a layout calls it:

    observations, actions, rewards, next_observations, extras
    terminals     true where an episode terminates
    masks         0 where an episode terminates
    timeouts      true where an episode ends, and is truncated unless it terminates
    episode_ids   in place of timeouts: a value that changes between episodes
    episode_ends  in place of timeouts: the offset past each episode's last row
    valids        in place of timeouts: false in a row that holds only a last observation
    discounts     `Step.discount`
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

ENDS = ("timeouts", "episode_ids", "episode_ends", "valids")
ROLES = (
    *("observations", "actions", "rewards", "next_observations", "extras"),
    *("terminals", "masks", "discounts", *ENDS),
)


class DataLayout(NamedTuple):
    name: str
    # Completes "If ..., pass this layout" in an error.
    condition: str
    # For each role, the names that its column may have. "x.*" stands for a dict of such columns.
    names: Mapping[str, tuple[str, ...]]
    # The roles that must be filled, beside observations and actions
    required: tuple[str, ...] = ()
    # The roles for whose absence an unused column could be to blame
    optional: tuple[str, ...] = ()
    # Whether a table holds one episode. Otherwise it may hold many, which its columns tell apart.
    is_episodic: bool = False
    # What an episode's last row is. With "either", the observations may have one row more.
    last_row: Literal["step", "observation", "either"] = "step"
    # The roles whose row t is about the step that led to observation t, not the one taken from it
    arriving: tuple[str, ...] = ()
    # What terminates an episode, beside `terminals` and `masks`
    terminator: Literal["every end", "a last discount of 0"] | None = None
    # The patterns of its other columns, which are never taken for one that is absent
    others: tuple[str, ...] = ()
    # The names that give away another layout, under which the same rows mean something else
    foreign: tuple[str, ...] = ()


def _names(*roles: str, **renamed: str | tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """`roles`, observations, actions and rewards go by their own names, unless `renamed`."""
    names = {x: x for x in ("observations", "actions", "rewards", *roles)} | renamed
    return {role: (x,) if isinstance(x, str) else x for role, x in names.items()}


_FLAT = ("next_observations", "episode_ids", "episode_ends")
_SINGULAR = {"observations": "observation", "actions": "action", "rewards": "reward"}
_STEP_TYPES = ("is_first", "is_last")
_ROBOMIMIC = ("states", "interventions", "policy_acting", "user_acting", "*_info")

LAYOUTS = {
    layout.name: layout
    for layout in [
        DataLayout(
            "d4rl",
            "episodes terminate at 'terminals' and are truncated at 'timeouts', as in D4RL",
            _names(*_FLAT, "terminals", "timeouts"),
            required=("rewards", "terminals"),
            optional=("next_observations", "timeouts"),
            foreign=("valids", *_STEP_TYPES),
        ),
        DataLayout(
            "ogbench",
            "'terminals' only marks where trajectories are cut, as in OGBench",
            _names(*_FLAT, "valids", timeouts="terminals", discounts="masks"),
            required=("timeouts",),
            optional=("next_observations", "rewards", "discounts", "valids"),
            others=("qpos", "qvel", "button_states", "oracle_reps"),
            foreign=("timeouts", *_STEP_TYPES),
        ),
        DataLayout(
            "jaxrl",
            "a mask of 0 terminates an episode and any other done truncates it, as in jaxrl",
            _names(*_FLAT, "masks", timeouts=("dones", "dones_float")),
            required=("rewards", "masks", "timeouts"),
            optional=("next_observations",),
            foreign=_STEP_TYPES,
        ),
        DataLayout(
            "episodes",
            "each table is one episode",
            _names(
                *("next_observations", "discounts", "extras"),
                terminals=("terminals", "terminations"),
                timeouts=("timeouts", "truncations"),
            ),
            required=("rewards",),
            optional=("next_observations", "terminals", "timeouts", "discounts"),
            is_episodic=True,
            last_row="either",
            others=_ROBOMIMIC,
            foreign=("discount", *_STEP_TYPES),
        ),
        DataLayout(
            "demos",
            "these are demonstrations, each of which terminates with its last row",
            _names(*_FLAT, "terminals", "timeouts"),
            optional=("rewards", "timeouts", "episode_ids", "episode_ends"),
            last_row="either",
            terminator="every end",
            others=(*_ROBOMIMIC, *_STEP_TYPES, "is_terminal", "discount"),
            foreign=("discount", *_STEP_TYPES),
        ),
        DataLayout(
            "lerobot",
            "these are LeRobot's demonstrations, each of which terminates with its last row",
            _names(
                observations="observation.*",
                actions="action",
                rewards="next.reward",
                episode_ids="episode_index",
            ),
            optional=("rewards", "episode_ids"),
            terminator="every end",
            others=(
                *("timestamp", "index", "frame_index", "task_index", "subtask_index", "*_is_pad"),
                *("next.done", "next.success", "next.truncated", "complementary_info.*"),
            ),
        ),
        DataLayout(
            "drq",
            "row t holds the action that led to observation t, as in DrQ-v2 and DreamerV2",
            _names(**_SINGULAR, discounts="discount", terminals="is_terminal"),
            required=("rewards",),
            optional=("terminals", "discounts"),
            is_episodic=True,
            last_row="observation",
            arriving=("actions", "rewards", "discounts", "terminals", "extras"),
            terminator="a last discount of 0",
            others=("physics", *_STEP_TYPES),
        ),
        DataLayout(
            "rlds",
            "row t holds the action taken at observation t, and the last row none, as in RLDS",
            _names(**_SINGULAR, discounts="discount", terminals="is_terminal"),
            optional=("rewards", "terminals", "discounts"),
            is_episodic=True,
            last_row="observation",
            arriving=("terminals",),
            others=_STEP_TYPES,
        ),
    ]
}
# Minari's flags end an episode wherever they stand.
MINARI = LAYOUTS["episodes"]._replace(is_episodic=False, optional=(), foreign=())
