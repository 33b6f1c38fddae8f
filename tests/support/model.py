"""A naive replay buffer in plain Python, sharing no code or method with the library.

It logs every step for ever, and works out from scratch what can be drawn. Examples are known by
the unique number in their first observation.
"""

import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np

import jaxreplay as jr


@dataclasses.dataclass
class Example:
    data: Any
    rows: list  # a window's stored steps, or else the first alone
    age: int
    in_episode: Any = None
    starts: Any = None  # which steps of a window begin an episode
    episode: Any = None  # a transition's episode, of which it is step `t`
    t: int = 0
    shard: int = 0
    env: int = 0
    oldest: int = 0  # for a transition, the first row of its environment that is still held


def zeros_like(tree):
    return jax.tree.map(np.zeros_like, tree)


def id_of(obs):
    return int(obs["id"] if isinstance(obs, dict) else obs)


class Items:
    """Under any eviction but "oldest", it keeps everything until `Model.keep_only` is called."""

    def __init__(self, capacity, evict="oldest"):
        self.capacity, self.evict, self.items, self.offered = capacity, evict, [], 0

    def add(self, env, item, priority):
        self.items.append({"step": item, "priority": priority, "at": self.offered})
        self.offered += 1
        if self.evict == "oldest":
            self.items = self.items[-self.capacity :]

    def clear(self):
        self.items = []

    def map(self, fn):
        for row in self.items:
            row["step"] = row["step"] | fn(row["step"])

    def held(self, env):
        return self.items

    def examples(self):
        return {
            id_of(row["step"]): Example(row["step"], [row], self.offered - 1 - row["at"])
            for row in self.items
        }


class Transitions:
    """Episodes as lists of rows; a row without a step holds only an observation."""

    def __init__(self, rows, envs, autoreset, n_step, gamma, stack, padding, keep_final_obs=False):
        self.__dict__.update(locals())
        self.episodes = [[[]] for _ in range(envs)]
        self.written, self.cleared = [0] * envs, [0] * envs
        self.resets_next = [False] * envs
        self.flagless_end = False  # whether `end` did something that no step could have said

    def _row(self, env, obs, step=None, priority=None):
        row = {"obs": obs, "step": step, "priority": priority, "at": self.written[env]}
        self.episodes[env][-1].append(row)
        self.written[env] += 1
        if step is None or (step.terminated and not self.keep_final_obs):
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
            if truncated or (step.terminated and self.keep_final_obs):
                self._row(env, step.final_obs)

    def end(self, env, final_obs=None):
        episode = self.episodes[env][-1]
        if episode:
            self.flagless_end |= episode[-1]["step"].truncated is None
        else:
            self.flagless_end |= bool(self.resets_next[env])  # the dummy step never comes
        self.resets_next[env] = False
        if episode and final_obs is not None:
            self._row(env, final_obs)
        elif episode:
            episode[-1]["step"] = None
            self.episodes[env].append([])

    def clear(self):
        self.cleared, self.flagless_end = list(self.written), False

    def map(self, fn):
        for episode in itertools.chain(*self.episodes):
            for t, row in enumerate(episode):
                if step := row["step"]:
                    row["step"] = step.replace(**fn(step.replace(obs=self._stacked(episode, t))))

    def _stacked(self, episode, t):
        """Of an observation with goals, only "id" is stacked."""
        obs = episode[t]["obs"]
        if self.stack is None:
            return obs
        pad = id_of(episode[0]["obs"]) * (self.padding == "repeat")
        times = range(t - self.stack + 1, t + 1)
        frames = np.array([id_of(episode[i]["obs"]) if i >= 0 else pad for i in times])
        return obs | {"id": frames} if isinstance(obs, dict) else frames

    def transition(self, episode, t, n_step=None, gamma=None):
        """The transition from step `t`, or None if its future has yet to come."""
        n_step, gamma = n_step or self.n_step, self.gamma if gamma is None else gamma
        first, last = episode[t]["step"], t
        # Rewards and discounts are flat vectors here, with an entry for each agent or one for all.
        reward, discount = 0.0, 1.0
        while last < min(t + n_step, len(episode)) and (step := episode[last]["step"]):
            reward = reward + discount * _flat(step.reward)
            discount = discount * gamma * (1 if step.discount is None else _flat(step.discount))
            if step.terminated:
                discount, last = 0 * discount, last + self.keep_final_obs
                break
            last += 1
        if last == len(episode):
            return None
        reward = _shaped(reward, first.reward)
        discount = discount if first.discount is None else _shaped(discount, first.discount)
        obs, next_obs = self._stacked(episode, t), self._stacked(episode, last)
        return jr.Transition(obs, first.action, reward, discount, next_obs, first.extras)

    def ahead(self, episode, t, offset):
        """The step `offset` after `t`, or None."""
        if not t <= t + offset < len(episode):
            return None
        step, following = episode[t + offset]["step"], episode[t + offset + 1 :]
        if step is None:
            step = zeros_like(episode[t]["step"])
        elif step.truncated is not None:
            # Under "next_step", the observation after a truncation may not have come yet.
            cut = following[0]["step"] is None if following else step.truncated
            step = step.replace(truncated=np.bool_(cut and not step.terminated))
        return step.replace(obs=self._stacked(episode, t + offset), final_obs=None)

    def one_step(self, example, offset):
        """The one-step transition `offset` after an example's own, or None unless it is whole."""
        episode, t = example.episode, example.t + offset
        if 0 <= t < len(episode) and self._starts_whole(episode, t, example.oldest):
            return self.transition(episode, t, n_step=1)
        return None

    def _starts_whole(self, episode, t, oldest):
        return episode[t]["step"] and episode[max(0, t - (self.stack or 1) + 1)]["at"] >= oldest

    def relabelled(self, episode, t, goal, reward_fn, terminal_fn, **returns):
        """The transition from step `t`, had the whole episode been played for `goal`."""
        again = [row | {"obs": row["obs"] | {"desired_goal": goal}} for row in episode]
        for row, after in itertools.pairwise(again):
            achieved, step = after["obs"]["achieved_goal"], row["step"]
            terminated = terminal_fn(achieved, goal) if terminal_fn else step.terminated
            row["step"] = step.replace(reward=reward_fn(achieved, goal), terminated=terminated)
        return self.transition(again, t, **returns)

    def examples(self):
        found = {}
        for env in range(self.envs):
            oldest = max(self.cleared[env], self.written[env] - self.rows)
            for episode in self.episodes[env]:
                for t, row in enumerate(episode):
                    if self._starts_whole(episode, t, oldest) and (
                        data := self.transition(episode, t)
                    ):
                        age = self.written[env] - 1 - row["at"]
                        found[id_of(row["obs"])] = Example(
                            data, [row], age, episode=episode, t=t, env=env, oldest=oldest
                        )
        return found


def _flat(tree):
    return np.hstack(jax.tree.leaves(tree)).astype(np.float64)


def _shaped(flat, like):
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(flat, np.cumsum([np.size(x) for x in leaves])[:-1])
    return structure.unflatten(p.reshape(np.shape(x)) for p, x in zip(parts, leaves, strict=True))


class Sequences:
    def __init__(
        self,
        rows,
        envs,
        length,
        period,
        episodes,
        within,
        align="time",
        priority_from="max",
        autoreset=None,
    ):
        self.__dict__.update(locals())
        self.log, self.cleared = [[] for _ in range(envs)], [0] * envs
        self.resets_next = [False] * envs

    def add(self, env, step, priority):
        if self.resets_next[env]:
            self.resets_next[env] = False
            return
        self.resets_next[env] = self.autoreset == "next_step" and step["done"]
        log = self.log[env]
        place = 0 if not log or log[-1]["last"] else log[-1]["place"] + 1
        log.append({"step": step, "priority": priority, "last": bool(step["done"]), "place": place})

    def end(self, env, final_obs=None):
        self.resets_next[env] = False
        if self.log[env]:
            self.log[env][-1]["last"] = True

    def clear(self):
        self.cleared = [len(log) for log in self.log]

    def map(self, fn):
        for row in itertools.chain(*self.log):
            row["step"] = row["step"] | fn(row["step"])

    def held(self, env):
        return self.log[env][self.cleared[env] :][-self.rows :]

    def _window(self, env, start):
        """The window that starts there, or None."""
        rows = self.log[env][start : start + self.length]
        own = [row for i, row in enumerate(rows) if not any(r["last"] for r in rows[:i])]
        if self.align == "episode":
            rows, place, complete = own, rows[0]["place"], own[-1]["last"]
        else:
            place, complete = start - self.cleared[env], False
        complete = complete or len(rows) == self.length
        if place % self.period or not complete or (self.within and len(own) < self.length):
            return None
        padding = self.length - len(rows)
        steps = [row["step"] for row in rows] + [zeros_like(rows[0]["step"])] * padding
        return Example(
            data={name: np.array([step[name] for step in steps]) for name in steps[0]},
            rows=rows,
            age=len(self.log[env]) - 1 - start,
            in_episode=np.arange(self.length) < len(own) if self.episodes else None,
            starts=[row["place"] == 0 for row in rows] + [False] * padding,
            env=env,
        )

    def examples(self):
        return {
            id_of(log[start]["step"]): window
            for env, log in enumerate(self.log)
            for start in range(len(log) - len(self.held(env)), len(log))
            if (window := self._window(env, start))
        }


class Model:
    """Priorities on top of one storage for each shard. A mixture is a model for each pool."""

    def __init__(self, storages, sampler):
        self.storages = storages
        pairs = sampler.members if isinstance(sampler, jr.Blend) else [(1, sampler)]
        self.shares, self.members = zip(*pairs, strict=True)
        keepers = [x for x in self.members if not isinstance(x, jr.Uniform | jr.Recent)]
        self.prioritized, self.sampler = bool(keepers), [*keepers, sampler][0]
        self.is_custom = isinstance(self.sampler, jr.Custom)
        self.alpha, self.params = (
            getattr(self.sampler, "alpha", 0.0),
            getattr(self.sampler, "params", None),
        )
        self.count = next((x.count for x in self.members if isinstance(x, jr.Recent)), None)
        self.priority, self.born, self.state = {}, {}, {}  # Under Custom, a priority is a mass.
        self.seen, self.rejected, self.calls, self.added = 1.0, 0, 0, 0
        self.refresh()

    def _accept(self, priority):
        if priority is None or not self.prioritized:
            return None
        if not math.isfinite(priority):
            self.rejected += 1
            return None
        self.seen = max(self.seen, abs(priority))
        return priority if self.is_custom else abs(priority)

    def _settle(self, id, state):
        """Give an example this state under Custom, unless its mass is faulty."""
        if (mass := float(self.sampler.mass(state, self.params))) >= 0:
            self.state[id], self.priority[id] = state, mass
        else:
            self.rejected += 1

    def with_params(self, params):
        self.params = params
        for id in self.examples:
            self._settle(id, self.state[id])

    def add(self, rows, offered):
        """`rows`: (shard, env, item, priority) in order. `offered` counts masked rows too."""
        self.added += offered
        given = [self._accept(priority) for *_, priority in rows]
        for (shard, env, item, _), priority in zip(rows, given, strict=True):
            self.storages[shard].add(env, item, priority)
        self.refresh([p for p in given if p is not None])

    def default(self, given=()):
        if getattr(self.sampler, "new_priority", "seen") == "stored":
            return max([max(self.priority.values(), default=1.0), *given])
        return self.seen

    def refresh(self, given=()):
        default = self.default(given)

        def first_priority(example):
            rule = getattr(self.storages[0], "priority_from", "max")
            rows = {"max": example.rows, "first": example.rows[:1], "last": example.rows[-1:]}[rule]
            own = [row["priority"] for row in rows if row["priority"] is not None]
            return max(own, default=default, key=by_magnitude)

        self.calls += 1
        self.examples = {
            id: dataclasses.replace(example, shard=shard)
            for shard, storage in enumerate(self.storages)
            for id, example in storage.examples().items()
        }
        new = [id for id in self.examples if id not in self.priority]
        self.priority = {
            id: self.priority.get(id, first_priority(example))
            for id, example in self.examples.items()
        }
        for id in new if self.is_custom else ():
            self.state[id], self.priority[id] = self.sampler.init(self.priority[id]), 0.0
            self._settle(id, self.state[id])
        self.new = new
        self.born = {id: self.born.get(id, self.calls) for id in self.examples}

    def keep_only(self, ids):
        if self.is_custom:  # An item that is never stored is never judged.
            masses = [self.sampler.mass(self.state[id], self.params) for id in {*self.new} - ids]
            self.rejected -= sum(bool(mass < 0) for mass in masses)
        for storage in self.storages:
            storage.items = [row for row in storage.items if id_of(row["step"]) in ids]
        self.refresh()

    def update(self, ids, priorities):
        named = {}
        for id, priority in zip(ids, priorities, strict=True):
            if id in self.priority and (accepted := self._accept(priority)) is not None:
                named.setdefault(id, []).append(accepted)
        for id, own in named.items():
            best = max(own, key=by_magnitude)
            if self.is_custom:
                self._settle(id, self.sampler.update(self.state[id], best, len(own)))
            else:
                self.priority[id] = best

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
        """For one shard's ids in order of rank; zeros if none can be drawn. No segments."""
        masses = [self._masses(member, ranked) for member in self.members]
        laws = [
            (share, x / x.sum()) for share, x in zip(self.shares, masses, strict=True) if x.any()
        ]
        if not any(share for share, _ in laws):
            laws = [(1, law) for _, law in laws]
        total = sum(share for share, _ in laws)
        return sum((share / total * law for share, law in laws), np.zeros(len(ranked)))

    def baselines(self, shards):
        """By id, its chance if each member drew uniformly among all that it can draw, anywhere."""
        drawable = [
            [
                id
                for ids in shards
                for id, x in zip(ids, self._masses(member, ids), strict=True)
                if x
            ]
            for member in self.members
        ]
        active = [(share, ids) for share, ids in zip(self.shares, drawable, strict=True) if ids]
        if not any(share for share, _ in active):
            active = [(1, ids) for _, ids in active]
        total = sum(share for share, _ in active)
        return {
            id: sum(share / total / len(ids) for share, ids in active if id in ids)
            for id in self.examples
        }

    def _masses(self, sampler, ranked):
        priority = np.array([self.priority[id] for id in ranked], np.float64)
        if isinstance(sampler, jr.RankBased):
            return power_law(len(ranked), self.alpha)
        if isinstance(sampler, jr.Proportional):
            return np.maximum((priority + sampler.epsilon) ** self.alpha, 1e-14)
        if isinstance(sampler, jr.Recent):
            own = [self.examples[id] for id in ranked]
            newer = [sum(y.env == x.env and y.age < x.age for y in own) for x in own]
            return np.float64(np.array(newer) < self.count)
        return priority if isinstance(sampler, jr.Custom) else np.ones(len(ranked))


def by_magnitude(priority):
    return abs(priority), priority


def power_law(size, alpha):
    mass = np.arange(1.0, size + 1) ** -alpha
    return mass / mass.sum()
