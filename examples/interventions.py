"""A simulated arm learns to reach while it runs at a fixed rate, and a "person" corrects it.

The arm has a thread of its own. Demonstrations and the person's interventions share one pool, which
fills half of each batch, as in HIL-SERL (Luo et al. 2024). The learner is a small RLPD (Ball et al.
2023): soft actor-critic with an ensemble of normalized critics. It saves in the background.
"""

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxreplay

BATCH_SIZE, UPDATES, CRITICS, TEMPERATURE = 128, 8, 4, 0.003
OPTIMIZER = optax.adam(1e-3)
Layers = list[tuple[Array, Array]]


class Arm(gym.Env):
    """Two links in a plane. An action turns the joints, and touching the goal pays 1."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (4,)), gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.angles, goal = self.np_random.uniform([-0.7, 0.8], [0.7, 2.2], (2, 2))
        self.goal = self.links(goal).sum(1)
        return self.observed(), {}

    def step(self, action: np.ndarray) -> Any:
        self.angles = np.clip(self.angles + 0.1 * np.clip(action, -1, 1), [-1, 0.5], [1, 2.5])
        touches = bool(np.linalg.norm(self.offset()) < 0.15)
        return self.observed(), float(touches), touches, False, {}

    @staticmethod
    def links(angles: np.ndarray) -> np.ndarray:
        return np.array([np.cos(angles.cumsum()), np.sin(angles.cumsum())])

    def offset(self) -> np.ndarray:
        return self.goal - self.links(self.angles).sum(1)

    def observed(self) -> np.ndarray:
        return np.float32([*(self.angles - [0, 1.5]), *self.offset()])


class Person(gym.Wrapper):
    """Takes over for three steps when the arm has come no closer for `patience` steps."""

    def __init__(self, env: gym.Env, patience: float) -> None:
        super().__init__(env)
        self.patience = patience

    def reset(self, **options: Any) -> Any:
        self.closest, self.waited, self.helping = np.inf, 0, 0
        return self.env.reset(**options)

    def step(self, action: np.ndarray) -> Any:
        arm, info = self.unwrapped, {}
        distance = np.linalg.norm(arm.offset())
        self.waited = 0 if distance < self.closest - 0.02 else self.waited + 1
        self.closest = min(self.closest, distance)
        self.helping = 3 if self.waited >= self.patience else max(self.helping - 1, 0)
        if self.helping:
            x, y = arm.links(arm.angles)[:, ::-1].cumsum(1)[:, ::-1]  # from each joint to the tip
            turn = np.linalg.solve([-y, x], arm.offset())
            action = info["intervene_action"] = np.float32(turn / max(abs(turn).max(), 0.1))
        return *self.env.step(action)[:4], info


class Learner(NamedTuple):
    params: dict[str, Any]  # of the actor, and of all critics along a leading axis
    targets: Layers
    opt_state: optax.OptState
    key: Array


@jax.jit
def initial(seed: int) -> Learner:
    def layers(key: Array, inputs: int, outputs: int) -> Layers:
        shapes = (inputs, 64), (64, 64), (64, outputs)
        weights = map(jax.nn.initializers.lecun_normal(), jax.random.split(key, 3), shapes)
        return [(x, jnp.zeros(x.shape[1])) for x in weights]

    key, actor_key, critics_key = jax.random.split(jax.random.key(seed), 3)
    critics = jax.vmap(lambda x: layers(x, 6, 1))(jax.random.split(critics_key, CRITICS))
    params = {"actor": layers(actor_key, 4, 4), "critics": critics}
    return Learner(params, critics, OPTIMIZER.init(params), key)


def policy(xp: Any, actor: Layers, x: Any, noise: Any) -> tuple[Any, Any]:
    """An action and its log density. The arm's `xp` is NumPy, so it never waits for the device."""
    for weights, bias in actor[:-1]:
        x = xp.maximum(x @ weights + bias, 0)
    mean, log_std = xp.split(x @ actor[-1][0] + actor[-1][1], 2, -1)
    log_std = xp.clip(log_std, -5, 1)
    action = xp.tanh(mean + xp.exp(log_std) * noise)
    return action, (-(noise**2) / 2 - log_std - xp.log(1 - action**2 + 1e-6)).sum(-1)


def values(critics: Layers, obs: Array, action: Array) -> Array:
    def value(layers: Layers) -> Array:
        x = jnp.concatenate([obs, action], -1)
        for weights, bias in layers[:-1]:
            x = jax.nn.relu(jax.nn.standardize(x @ weights + bias))
        return (x @ layers[-1][0] + layers[-1][1])[:, 0]

    return jax.vmap(value)(critics)


def learn(learner: Learner, batch: jaxreplay.Batch) -> tuple[Learner, None, None]:
    t, fixed = batch.data, learner.params
    key, noise_key, pair_key = jax.random.split(learner.key, 3)
    noise, next_noise = jax.random.normal(noise_key, (2, *t.action.shape))
    next_action, _ = policy(jnp, fixed["actor"], t.next_obs, next_noise)
    pair = jax.random.choice(pair_key, CRITICS, (2,), replace=False)
    target = t.target(values(learner.targets, t.next_obs, next_action)[pair].min(0))

    def loss(params: dict[str, Any]) -> Array:
        critics = (values(params["critics"], t.obs, t.action) - target) ** 2
        action, log_density = policy(jnp, params["actor"], t.obs, noise)
        actor = TEMPERATURE * log_density - values(fixed["critics"], t.obs, action).mean(0)
        return jnp.mean(batch.weight * (critics.mean(0) + actor))

    change, opt_state = OPTIMIZER.update(jax.grad(loss)(fixed), learner.opt_state)
    params = optax.apply_updates(fixed, change)
    targets = optax.incremental_update(params["critics"], learner.targets, 0.02)
    return Learner(params, targets, opt_state, key), None, None


class Robot:
    """Steps the arm `hz` times a second, with the newest `actor` that the learner has put here."""

    def __init__(self, env: gym.Env, actor: Layers, hz: float, seed: int) -> None:
        self.env, self.actor, self.hz, self.rng = env, actor, hz, np.random.default_rng(seed)
        self.stalls: list[float] = []  # how many seconds each step, with any reset, took
        self.interventions, self.is_stopped = 0, threading.Event()

    def run(self, steps: int) -> None:
        obs, _ = self.env.reset()
        while len(self.stalls) < steps:
            start = time.perf_counter()
            action, _ = policy(np, self.actor, obs, self.rng.standard_normal(2))
            obs, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                obs, _ = self.env.reset()
            self.interventions += "intervene_action" in info
            self.stalls.append(time.perf_counter() - start)
            if self.is_stopped.wait(1 / self.hz - self.stalls[-1]):
                break


def successes(env: gym.Env, actor: Layers, episodes: int) -> int:
    """In how many episodes the arm touches the goal, without exploration."""
    total = 0
    for _ in range(episodes):
        (obs, _), terminated, truncated = env.reset(), False, False
        while not (terminated or truncated):
            obs, _, terminated, truncated, _ = env.step(policy(np, actor, obs, np.zeros(2))[0])
        total += terminated
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--hz", type=float, default=20)
    parser.add_argument("--every", type=int, default=200, help="steps between checkpoints")
    parser.add_argument("--folder", type=Path, default=Path("checkpoints/interventions"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    person = Person(gym.wrappers.TimeLimit(Arm(), 40), patience=0)
    person.reset(seed=args.seed)
    shares = {"demos": 0.5, "own": 0.5}
    pools = {name: jaxreplay.gymnasium.make_buffer(person, 100_000, gamma=0.9) for name in shares}
    memory = jaxreplay.ReplayMemory(jaxreplay.mixture, pools, shares, seed=args.seed)
    options = {"memory": memory, "action_key": "intervene_action"}
    learner = initial(args.seed)
    actor = jax.device_get(learner.params["actor"])

    # A person without patience steers all the time, which makes demonstrations.
    successes(jaxreplay.gymnasium.record(person, pool="demos", **options)[0], actor, 20)
    person.patience = 4
    env, _ = jaxreplay.gymnasium.record(
        person, pool="own", copy_to={"demos": "intervene_action"}, **options
    )
    robot, updates, saved_at = Robot(env, actor, args.hz, args.seed), 0, 0
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(robot.run, args.steps)
        try:
            while not running.done():
                if updates > UPDATES * len(robot.stalls):  # The learner is ahead of the arm.
                    time.sleep(0.005)
                    continue
                learner, _ = memory.train(learn, learner, BATCH_SIZE, updates=UPDATES)
                robot.actor, updates = jax.device_get(learner.params["actor"]), updates + UPDATES
                if len(robot.stalls) >= saved_at + args.every:
                    saved_at = len(robot.stalls)
                    memory.save(args.folder, wait=False)
                    print(
                        f"step {saved_at}: {robot.interventions} interventions so far", flush=True
                    )
        finally:
            robot.is_stopped.set()
        running.result()

    person.patience = np.inf
    with env.paused():
        unaided = successes(env, robot.actor, 100)
    memory.save(args.folder)
    print(f"{len(robot.stalls)} steps, {robot.interventions} interventions, {updates} updates")
    print(f"unaided, it reaches {unaided} of 100 goals")
    print(f"the longest stall was {1000 * max(robot.stalls):.0f} ms")


if __name__ == "__main__":
    main()
