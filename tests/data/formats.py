"""Episodes as each library writes them, and the transitions that a plain loop finds in them."""

import ast
import re
from typing import NamedTuple

import jax
import numpy as np

import jaxreplay as jr


class Episode(NamedTuple):
    obs: np.ndarray  # [steps + 1, 2]
    action: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    terminates: bool


def random_episodes(seed, count=5):
    """Both kinds of end occur, and every episode has a reward and a discount that is not 1."""
    rng, found = np.random.default_rng(seed), []
    for i, terminates in enumerate(rng.permutation(np.arange(count) % 2 == 0)):
        n = rng.integers(1 if i else 4, 7)
        discount = np.ones(n, np.float32)
        discount[: n - 1][1:2] = 0
        obs = rng.integers(1, 1000, (n + 1, 2)).astype(np.float32)
        reward = rng.integers(2, 9, n).astype(np.float32)
        found.append(Episode(obs, rng.integers(2, 99, n), reward, discount, bool(terminates)))
    return found


def last(episode, value=True):
    return (np.arange(len(episode.action)) == len(episode.action) - 1) & value


def joined(tables):
    return jax.tree.map(lambda *xs: np.concatenate(xs), *tables)


def steps(e):
    return {"observations": e.obs[:-1], "actions": e.action, "rewards": e.reward}


def d4rl(e):
    flags = {"terminals": last(e, e.terminates), "timeouts": last(e, not e.terminates)}
    return steps(e) | flags | {"next_observations": e.obs[1:]}


def d4rl_without_next(e):
    return {name: x for name, x in d4rl(e).items() if name != "next_observations"}


def jaxrl(e):
    flags = {"masks": 1.0 - last(e, e.terminates), "dones": last(e)}
    return steps(e) | flags | {"next_observations": e.obs[1:]}


def ogbench(e):
    flags = {"terminals": np.float32(last(e)), "masks": e.discount}
    return steps(e) | flags | {"next_observations": e.obs[1:]}


def compact_ogbench(e):
    own = {"observations": e.obs, "actions": np.r_[e.action, 0], "rewards": np.r_[e.reward, 0]}
    return own | {"terminals": np.r_[last(e), 1.0], "valids": np.r_[e.reward * 0 + 1, 0]}


def minari(e):
    flags = {"terminations": last(e, e.terminates), "truncations": last(e, not e.terminates)}
    return steps(e) | flags | {"observations": e.obs, "discounts": e.discount}


def robomimic(e):
    return steps(e) | {"terminals": np.int64(last(e, e.terminates)), "next_observations": e.obs[1:]}


def lerobot(e, i=0):
    t = np.arange(len(e.action))
    own = {"observation.state": e.obs[:-1], "action": e.action, "next.reward": e.reward}
    own |= {"episode_index": t * 0 + i, "frame_index": t, "timestamp": t / 30}
    return own | {"next.done": last(e), "observation.state_is_pad": t == 0}


def drq(e):
    discount = np.r_[1, e.discount * ~last(e, e.terminates)]
    own = {"observation": e.obs, "action": np.r_[0, e.action], "reward": np.r_[0, e.reward]}
    return own | {"reward": own["reward"][:, None], "discount": discount[:, None]}


def step_types(e):
    is_last = np.r_[False, last(e)]
    return {"is_first": is_last[::-1], "is_last": is_last, "is_terminal": is_last & e.terminates}


def dreamer(e):
    return drq(e) | step_types(e) | {"discount": np.r_[1, e.discount]}


def rlds(e):
    own = {"observation": e.obs, "action": np.r_[e.action, 77], "reward": np.r_[e.reward, 0]}
    return own | step_types(e) | {"discount": np.r_[e.discount, 0]}


class Format(NamedTuple):
    layout: str
    write: object  # the data of some episodes: a table, or a list of them
    optional: tuple  # columns
    finals: bool = True  # It has the observation after a truncation.
    discounts: bool = False
    terminates: bool | None = None  # every episode, or none


def flat(write):
    return lambda episodes: joined(map(write, episodes))


def listed(write):
    return lambda episodes: list(map(write, episodes))


def with_ids(write, *without):
    def table(episodes):
        ids = np.repeat(np.arange(len(episodes)), [len(e.action) for e in episodes])
        own = flat(write)(episodes) | {"episode_ids": ids}
        return {name: x for name, x in own.items() if name not in without}

    return table


def with_offsets(episodes):
    return flat(steps)(episodes) | {"episode_ends": np.cumsum([len(e.action) for e in episodes])}


def sharded(write):
    return lambda episodes: [write(episodes[:3]), write(episodes[3:])]


NEXT = "next_observations"
FORMATS = {
    "d4rl": Format("d4rl", flat(d4rl), (NEXT, "timeouts")),
    "d4rl without next": Format("d4rl", flat(d4rl_without_next), ("timeouts",), finals=False),
    "d4rl by ids": Format(
        "d4rl", with_ids(d4rl_without_next, "timeouts"), ("episode_ids",), finals=False
    ),
    "d4rl in shards": Format("d4rl", sharded(flat(d4rl)), (NEXT, "timeouts")),
    "jaxrl": Format("jaxrl", flat(jaxrl), (NEXT,)),
    "ogbench": Format(
        "ogbench", flat(ogbench), (NEXT, "rewards", "masks"), discounts=True, terminates=False
    ),
    "compact ogbench": Format(
        "ogbench", flat(compact_ogbench), ("rewards", "valids"), terminates=False
    ),
    "minari": Format(
        "episodes", listed(minari), ("terminations", "truncations", "discounts"), discounts=True
    ),
    "robomimic": Format("episodes", listed(robomimic), (NEXT, "terminals")),
    "demos": Format("demos", listed(steps), ("rewards",), terminates=True),
    "demos by offsets": Format("demos", with_offsets, ("rewards", "episode_ends"), terminates=True),
    "demos in shards": Format("demos", sharded(with_ids(steps)), ("episode_ids",), terminates=True),
    "lerobot": Format(
        "lerobot",
        lambda episodes: joined(lerobot(e, i) for i, e in enumerate(episodes)),
        ("next.reward", "episode_index"),
        terminates=True,
    ),
    "drq": Format("drq", listed(drq), ("discount",), discounts=True),
    "dreamer": Format("drq", listed(dreamer), ("discount", "is_terminal"), discounts=True),
    "rlds": Format(
        "rlds", listed(rlds), ("reward", "discount", "is_terminal", "is_last"), discounts=True
    ),
}


def wanted(episodes, form, n_step=2):
    """(obs, action, reward, discount, next_obs) of every transition, with gamma 0.5."""
    found = []
    for e in episodes:
        terminates = e.terminates if form.terminates is None else form.terminates
        n = len(e.action) - (not (form.finals or terminates))
        for t in range(n):
            reward, discount, stop = 0, 1, min(t + n_step, n)
            for k in range(t, stop):
                reward += discount * e.reward[k]
                discount *= 0.5 * (e.discount[k] if form.discounts else 1)
            if terminates and stop == n:
                discount, stop = 0, stop - 1
            found.append((e.obs[t].tolist(), e.action[t], reward, discount, e.obs[stop].tolist()))
    return found


@jax.jit
def _all_slots(buffer):
    return buffer.get(buffer.index_of(np.arange(buffer.capacity)))


def held(buffer):
    batch = jax.device_get(_all_slots(buffer))
    t = jax.tree.map(lambda x: x[batch.valid].tolist(), batch.data)
    obs, next_obs = (x["state"] if isinstance(x, dict) else x for x in (t.obs, t.next_obs))
    return list(zip(obs, t.action, t.reward, t.discount, next_obs, strict=True))


def loaded(data, **options):
    return held(jr.from_dataset(data, **{"capacity": 48, "n_step": 2, "gamma": 0.5} | options))


def advice(error):
    """The calls that an error gives, as a dict from each condition to its arguments."""
    pattern = r"If ((?:(?! If ).)*?), pass ((?:layout='\w+'(?:, )?)?(?:columns=\{.*?\})?)\.(?= |$)"
    return {
        condition: {
            x.arg: ast.literal_eval(x.value) for x in ast.parse(f"f({call})").body[0].value.keywords
        }
        for condition, call in re.findall(pattern, str(error))
    }
