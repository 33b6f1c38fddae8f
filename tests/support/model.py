"""A naive replay buffer in plain Python, sharing no code or method with the library.

It logs every step for ever, and works out from scratch what can be drawn. Examples are known by
the unique number in their first observation.
"""

import dataclasses
import math
from typing import Any

import numpy as np

import jaxreplay as jr


@dataclasses.dataclass
class Example:
    data: Any
    rows: list  # those that give it its first priority
    in_episode: Any = None
    shard: int = 0


class Items:
    def __init__(self, capacity):
        self.capacity, self.items = capacity, []

    def add(self, env, item, priority):
        self.items = [*self.items, {"step": item, "priority": priority}][-self.capacity :]

    def clear(self):
        self.items = []

    def examples(self):
        return {int(row["step"]["id"]): Example(row["step"], [row]) for row in self.items}


class Transitions:
    """Episodes as lists of rows; a row without a step holds only an observation."""

    def __init__(self, rows, envs, autoreset, n_step, gamma, stack, padding):
        self.__dict__.update(locals())
        self.episodes = [[[]] for _ in range(envs)]
        self.written, self.cleared = [0] * envs, [0] * envs
        self.resets_next = [False] * envs

    def _row(self, env, obs, step=None, priority=None):
        row = {"obs": obs, "step": step, "priority": priority, "at": self.written[env]}
        self.episodes[env][-1].append(row)
        self.written[env] += 1
        if step is None or step.terminated:
            self.episodes[env].append([])

    def add(self, env, step, priority):
        truncated = step.truncated and not step.terminated
        if self.resets_next[env]:
            self.resets_next[env] = False
            self._row(env, step.obs)
        elif self.autoreset == "next_step":
            self.resets_next[env] = step.terminated or step.truncated
            self._row(env, step.obs, step, priority)
        elif truncated and step.final_obs is None:
            self._row(env, step.obs)
        else:
            self._row(env, step.obs, step, priority)
            if truncated:
                self._row(env, step.final_obs)

    def end(self, env, final_obs=None):
        self.resets_next[env] = False
        if self.episodes[env][-1] and final_obs is not None:
            self._row(env, final_obs)
        elif self.episodes[env][-1]:
            self.episodes[env][-1][-1]["step"] = None
            self.episodes[env].append([])

    def clear(self):
        self.cleared = list(self.written)

    def _stacked(self, episode, t):
        if self.stack is None:
            return episode[t]["obs"]
        pad = episode[0]["obs"] * (self.padding == "repeat")
        return [episode[i]["obs"] if i >= 0 else pad for i in range(t - self.stack + 1, t + 1)]

    def _transition(self, episode, t):
        first, reward, discount, last = episode[t]["step"], 0.0, 1.0, t
        while last < min(t + self.n_step, len(episode)) and (step := episode[last]["step"]):
            reward += discount * step.reward
            discount *= self.gamma * (1 if step.discount is None else step.discount)
            if step.terminated:
                discount = 0.0
                break
            last += 1
        if last == len(episode):
            return None
        obs, next_obs = (np.array(self._stacked(episode, i)) for i in (t, last))
        return jr.Transition(obs, first.action, reward, discount, next_obs, first.extras)

    def examples(self):
        found = {}
        for env in range(self.envs):
            oldest = max(self.cleared[env], self.written[env] - self.rows)
            for episode in self.episodes[env]:
                for t, row in enumerate(episode):
                    kept = episode[max(0, t - (self.stack or 1) + 1)]["at"] >= oldest
                    if kept and row["step"] and (example := self._transition(episode, t)):
                        found[int(row["obs"])] = Example(example, [row])
        return found


class Sequences:
    def __init__(self, rows, envs, length, period, episodes, within):
        self.__dict__.update(locals())
        self.clear()

    def add(self, env, step, priority):
        self.log[env].append({"step": step, "priority": priority, "last": bool(step["done"])})

    def end(self, env, final_obs=None):
        if self.log[env]:
            self.log[env][-1]["last"] = True

    def clear(self):
        self.log = [[] for _ in range(self.envs)]

    def examples(self):
        found = {}
        for log in self.log:
            for start in range(0, len(log) - self.length + 1, self.period):
                rows = log[start : start + self.length]
                mask = [not any(row["last"] for row in rows[:i]) for i in range(self.length)]
                if start >= len(log) - self.rows and (all(mask) or not self.within):
                    data = {k: np.array([row["step"][k] for row in rows]) for k in rows[0]["step"]}
                    in_episode = np.array(mask) if self.episodes else None
                    found[int(data["id"][0])] = Example(data, rows, in_episode)
        return found


class Model:
    """Priorities on top of one storage for each shard. A mixture is a model for each pool."""

    def __init__(self, storages, sampler):
        self.storages, self.sampler = storages, sampler
        self.prioritized = not isinstance(sampler, jr.Uniform)
        self.alpha = getattr(sampler, "alpha", 0.0)
        self.priority, self.born = {}, {}
        self.seen, self.rejected, self.calls = 1.0, 0, 0
        self.refresh()

    def _accept(self, priority):
        if priority is None or not self.prioritized:
            return None
        if not math.isfinite(priority):
            self.rejected += 1
            return None
        self.seen = max(self.seen, abs(priority))
        return abs(priority)

    def add(self, rows):
        """`rows`: (shard, env, item, priority) in order."""
        given = [self._accept(priority) for *_, priority in rows]
        for (shard, env, item, _), priority in zip(rows, given, strict=True):
            self.storages[shard].add(env, item, priority)
        self.refresh([p for p in given if p is not None])

    def refresh(self, given=()):
        default = self.seen
        if getattr(self.sampler, "new_priority", "seen") == "stored":
            default = max([max(self.priority.values(), default=1.0), *given])

        def first_priority(example):
            own = [row["priority"] for row in example.rows if row["priority"] is not None]
            return max(own, default=default)

        self.calls += 1
        self.examples = {
            id: dataclasses.replace(example, shard=shard)
            for shard, storage in enumerate(self.storages)
            for id, example in storage.examples().items()
        }
        self.priority = {
            id: self.priority.get(id, first_priority(example))
            for id, example in self.examples.items()
        }
        self.born = {id: self.born.get(id, self.calls) for id in self.examples}

    def update(self, ids, priorities):
        best = {}
        for id, priority in zip(ids, priorities, strict=True):
            if id in self.priority and (accepted := self._accept(priority)) is not None:
                best[id] = max(accepted, best.get(id, 0))
        self.priority |= best

    def clear(self):
        for storage in self.storages:
            storage.clear()
        self.seen = 1.0
        self.refresh()

    def standing(self, id):
        """A key that sorts from the last rank to the first. Steps born together are tied."""
        is_item = isinstance(self.storages[0], Items)
        return self.priority[id], list(self.examples).index(id) if is_item else self.born[id]

    def probabilities(self, ranked):
        """For one shard's ids in order of rank. Segments are checked apart."""
        if isinstance(self.sampler, jr.RankBased):
            return power_law(len(ranked), self.alpha)
        priority = np.array([self.priority[id] for id in ranked], np.float64)
        mass = np.maximum((priority + getattr(self.sampler, "epsilon", 0)) ** self.alpha, 1e-14)
        return mass / mass.sum()


def power_law(size, alpha):
    mass = np.arange(1.0, size + 1) ** -alpha
    return mass / mass.sum()
