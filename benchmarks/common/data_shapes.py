"""The items that the benchmarks store, and what stands in for a learner."""

from typing import Any

import numpy as np

AGENTS = 8


def items(*shape: int) -> dict[str, np.ndarray]:
    """The reference item: five leaves."""
    rng = np.random.default_rng(0)
    return {
        "obs": rng.standard_normal((*shape, 16), np.float32),
        "next_obs": rng.standard_normal((*shape, 16), np.float32),
        "action": rng.integers(0, 4, shape, np.int32),
        "reward": rng.standard_normal(shape, np.float32),
        "done": np.asarray(rng.random(shape) < 0.05),
    }


def errors(data: dict[str, Any]) -> Any:
    """Reads every leaf of JAX or NumPy arrays."""
    change = (data["next_obs"] - data["obs"]).sum(-1)
    return change + (data["reward"] + data["action"] * data["done"]).reshape(change.shape)


def teams(*shape: int) -> dict[str, dict[str, np.ndarray]]:
    """An observation, an action, a reward and a flag for each of eight agents: 32 leaves."""
    one = {name: x for name, x in items(AGENTS, *shape).items() if name != "next_obs"}
    return {f"agent {i}": {name: np.array(x[i]) for name, x in one.items()} for i in range(AGENTS)}


def team_errors(data: dict[str, Any]) -> Any:
    return sum(x["obs"].sum(-1) + x["reward"] + x["action"] * x["done"] for x in data.values())
