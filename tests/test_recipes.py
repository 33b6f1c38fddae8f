"""Each recipe of docs/recipes.md, against a plain statement of what its algorithm draws."""

import collections
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import KEY, keys, many, row
from tests.support.pages import ROOT, python_blocks

names = {}
for block in python_blocks(ROOT / "docs" / "recipes.md"):
    exec(block, names)
recipes = types.SimpleNamespace(**names)

# Each episode's length, and whether it terminates. Step t of episode i shows 100 i + t + 1.
EPISODES = [(7, True), (2, False), (1, True), (9, False), (4, True)]
IDS = np.concatenate([100 * i + 1 + np.arange(n) for i, (n, _) in enumerate(EPISODES)])
LAST = np.append(np.diff(IDS) > 1, True)


def transitions(n_step, **options):
    terminated = LAST & np.array([EPISODES[id // 100][1] for id in IDS])
    extras = {"policy": np.float32(IDS)}
    steps = jr.Step(IDS, -IDS, np.float32(IDS), terminated, LAST, IDS + 1, extras)
    options |= {"num_envs": 1, "autoreset": "manual", "n_step": n_step, "gamma": 0.5}
    buffer = jr.transition_buffer(jax.tree.map(lambda x: x[0], steps), 32, **options)
    return buffer.add(jax.tree.map(lambda x: x[:, None], steps))


def following(id, n):
    """The ids of up to `n` steps of one episode, from `id` on."""
    return [x for x in range(id, id + n) if x in IDS]


def n_step_return(id, n, value=lambda obs: 0):
    steps = following(id, n)
    terminates = EPISODES[id // 100][1] and steps[-1] + 1 not in IDS
    rewards = sum(0.5**k * x for k, x in enumerate(steps))
    return rewards + (0 if terminates else 0.5 ** len(steps) * value(steps[-1] + 1))


def padded(values, n):
    return [*values, *[0] * (n - len(values))]


def test_q_chunking():
    t, mask = jax.jit(recipes.action_chunks, static_argnums=2)(transitions(4), KEY, 256)
    ids = t.obs.tolist()
    assert set(ids) == set(IDS)
    assert (-t.action).tolist() == [padded(following(id, 4), 4) for id in ids]
    assert (mask == (t.action != 0)).all()
    assert_close(t.target(1.0 * t.next_obs), np.array([n_step_return(id, 4, float) for id in ids]))


def test_mr_q():
    slices, batch = recipes.slices_and_returns(transitions(5, sampler=recipes.LAP), KEY, 256)
    ids = batch.data.obs.tolist()
    assert slices.data.reward.tolist() == [padded(following(id, 5), 5) for id in ids]
    assert_close(batch.data.reward, np.array([n_step_return(id, 3) for id in ids]))


def test_muzero():
    buffer = transitions(5)
    index = buffer.sample(KEY, 256).index
    t, target, mask = recipes.unrolled(buffer, index, lambda obs: 2.0 * obs, unroll=2, n=3)
    steps = [following(id, 3) for id in t.obs[:, 0].tolist()]
    wanted = [padded([n_step_return(x, 3, lambda obs: 2 * obs) for x in own], 3) for own in steps]
    assert_close(target, np.array(wanted))
    assert (
        t.extras["policy"].tolist() == [padded(own, 3) for own in steps] == (mask * t.obs).tolist()
    )

    buffer = recipes.reanalysed(buffer, buffer.index_of([0, 5]), lambda obs: -1.0 * obs, unroll=2)
    now = buffer.get(index).data
    assert (
        now.extras["policy"] == jnp.where(np.isin(now.obs, [1, 2, 3, 6, 7]), -1, 1) * now.obs
    ).all()


def test_retrace():
    terminated = LAST & np.array([EPISODES[id // 100][1] for id in IDS])
    chance = lambda id: 0.2 + id % 4 / 5  # noqa: E731
    steps = jr.Step(
        IDS, IDS % 2, np.float32(IDS), terminated, LAST, IDS + 1, {"chance": chance(IDS)}
    )
    options = {"num_envs": 1, "autoreset": "manual", "n_step": 4, "gamma": 0.5}
    buffer = jr.transition_buffer(row(steps, 0), 32, **options).add(row(steps, np.s_[:, None]))

    def q(obs):
        return obs[..., None] * np.array([1.0, -0.5]) + 3

    def policy(obs):
        return (obs[..., None] % 3 + 1) * np.array([0.25, -0.25]) + np.array([0, 1])

    def recursive(id, *later):
        if not later and id in IDS[terminated]:
            return id
        after = np.array(id + 1)
        value = policy(after) @ q(after)
        if later:
            ratio = 0.9 * min(1, policy(after)[after % 2] / chance(after))
            value += ratio * (recursive(*later) - q(after)[after % 2])
        return id + 0.5 * value

    @jax.jit
    def drawn(buffer):
        batch = buffer.sample(KEY, 256)
        return batch.data.obs, recipes.retrace_targets(buffer, batch.index, q, policy, 0.9)

    ids, targets = jax.device_get(drawn(buffer))
    assert set(ids) == set(IDS)
    assert_close(targets, np.float32([recursive(*following(id, 4)) for id in ids]), rtol=1e-4)


def test_alphazero():
    # Who moves at each turn, and who wins. The fourth game is cut short, and the last is running.
    games = [("abab", "b"), ("aab", "a"), ("ab", "draw"), ("ab", "cut"), ("aba", "running")]
    turns, wanted = [], {}
    for players, result in games:
        for t, player in enumerate(players):
            outcome = (result == player) - (result in "ab" and result != player)
            last, sign = t == len(players) - 1, 1.0 if players[t + 1 : t + 2] == player else -1.0
            ends = last and result in ("a", "b", "draw"), last and result == "cut"
            if result != "running":
                wanted[len(turns)] = outcome, result == "cut"
            turns += [jr.Step(len(turns), 0, float(last * outcome), *ends, 0, discount=sign)]
    buffer = recipes.game_buffer(turns[0], 32, 1, longest_game=4)
    t = many(buffer.add(jax.tree.map(lambda *x: np.array(x)[:, None], *turns)), 256, 1).data
    drawn = np.concatenate([t.obs, t.reward, t.discount != 0]).T.tolist()
    assert {obs: (outcome, is_cut) for obs, outcome, is_cut in drawn} == wanted


def test_td_mpc2():
    steps = {"obs": IDS, "action": -IDS, "reward": 2 * IDS, "last": LAST}
    buffer = recipes.slice_buffer(jax.tree.map(lambda x: x[0], steps), 32, 1)
    buffer = buffer.add(jax.tree.map(lambda x: x[:, None], steps))
    obs, action, reward = recipes.time_major(buffer.sample(KEY, 4096))
    starts = [id for id in IDS if id + 3 in IDS]
    assert_frequencies([starts.index(x) for x in obs[0].tolist()], [1 / len(starts)] * len(starts))
    assert (obs == obs[0] + np.arange(4)[:, None]).all()
    assert (action == -obs[1:]).all() and (reward == 2 * obs[1:]).all()


def test_r2d2():
    terminated = LAST & np.array([EPISODES[id // 100][1] for id in IDS])
    steps = {"id": IDS, "state": (np.float32(IDS) / 2,), "terminated": terminated}
    steps |= {"truncated": LAST & ~terminated}
    example = jax.tree.map(lambda x: x[0], steps)
    buffer = recipes.r2d2_buffer(example, 32, 1, "next_step", length=6, period=2)
    with_dummies = lambda x: np.insert(x, np.flatnonzero(LAST) + 1, 0)[:, None]  # noqa: E731
    buffer = buffer.add(jax.tree.map(with_dummies, steps), priority=with_dummies(IDS % 7))
    batch = buffer.top(int(buffer.size))
    windows = [following(id, 6) for id in batch.data["id"][:, 0].tolist()]
    assert sorted(own[0] for own in windows) == [id for id in IDS if id % 2]
    assert buffer.priorities(batch.index).tolist() == [max(x % 7 for x in own) for own in windows]

    def summing(state, steps):
        sums = state[0][:, None] + steps["id"].cumsum(1)
        return (sums[:, -1],), -sums[:, :-1]

    # A step has an error if it terminates, or if the window holds the observation after it.
    counts = [min(len(own) - (own[-1] not in IDS[terminated]), 5) for own in windows]
    errors = [(own[0] / 2 + np.cumsum(own))[2:n] for own, n in zip(windows, counts, strict=True)]
    wanted = [0.9 * x.max() + 0.1 * x.mean() if x.size else 0 for x in errors]
    assert_close(recipes.r2d2_errors(batch, summing, burn_in=2)[1], np.array(wanted))


def stream(time, first=0):
    """Two environments. Step t of environment e is 100 e + t."""
    ids = first + np.arange(time)[:, None] + [0, 100]
    ones = np.ones(ids.shape, np.float32)
    return {"id": ids, "is_last": ids % 5 == 0, "latent": ones, "priority": ones, "visits": 0 * ids}


def dreamer(time):
    example = jax.tree.map(lambda x: x[0, 0], stream(1))
    return recipes.dreamer_buffer(example, 64, 2, length=3, recent=2).add(stream(time))


def by_first_step(buffer):
    batch = buffer.top(int(buffer.size))
    return batch.data["id"][:, 0].tolist(), batch


def test_dreamer_mixes_selectors_and_writes_back():
    buffer = dreamer(10)
    ids, batch = by_first_step(buffer)
    priority = np.float32(ids) + 1
    buffer = buffer.update_priorities(batch.index, priority)
    is_recent = np.array(ids) % 100 >= 6
    law = 0.5 / 16 + 0.25 * priority / priority.sum() + 0.25 * is_recent / 4
    drawn = many(buffer, 8, 2000)
    assert_frequencies([ids.index(x) for x in drawn.data["id"][:, 0, 0]], law)

    first = buffer.get(buffer.index_at(jnp.array([9])))
    steps, _ = recipes.written_back(buffer, first, jnp.array([[7.0, 8.0, 9.0]])).contents()
    assert steps["latent"][:5].T.tolist() == [[7, 8, 9, 1, 1], [1] * 5]


def test_dreamer_learns_from_each_fresh_window_first():
    buffer, taken, queue, time = dreamer(1), 0, collections.deque(), 1
    draw = jax.jit(functools.partial(recipes.fresh_first, batch_size=3, num_envs=2, length=3))
    for steps in 2, 1, 8, 0, 0, 1, 2:
        for t in range(time, time := time + steps):
            buffer = buffer.add(stream(1, t))
            queue += [t - 2, t + 98] * (t % 3 == 2)
        batch, taken = draw(buffer, taken, KEY)
        wanted = [queue.popleft() for _ in range(min(3, len(queue)))]
        assert batch.data["id"][: len(wanted), 0].tolist() == wanted and batch.valid.all()
    assert taken == 10


def test_priorities_by_step_and_curious_replay():
    buffer, starts = dreamer(10), [2, 3, 107]
    index = buffer.index_at(9 - np.array(starts) % 100, env=np.array(starts) // 100)
    losses = np.float32(buffer.get(index).data["id"]) / 3
    visits = collections.Counter(x + t for x in starts for t in range(3))

    ids, batch = by_first_step(new := recipes.with_step_priorities(buffer, index, losses))
    own = np.array(
        [[(x / 3 if x in visits else 1) ** 0.8 for x in range(id, id + 3)] for id in ids]
    )
    assert_close(new.priorities(batch.index), own.max(1) / 2 + own.mean(1) / 2)

    ids, batch = by_first_step(new := recipes.curious(buffer, index, losses))
    wanted = {x - 2: 1e4 * 0.7**n + (x / 3 + 0.01) ** 0.7 for x, n in visits.items()}
    assert_close(new.priorities(batch.index), np.array([wanted.get(id, 1.0) for id in ids]))


def items(sampler, n=6, **options):
    return jr.item_buffer(0, 8, sampler=sampler).add(np.arange(n), **options)


ERRORS = np.float32([0, -0.5, 1, 3, -8, 20])


def test_lap():
    buffer = items(recipes.LAP)
    mass = np.maximum(np.abs(ERRORS), 1) ** 0.4
    buffer = recipes.lap_update(buffer, buffer.peek(6).index, ERRORS).add(6)
    mass = np.append(mass, mass.max())
    assert_frequencies(many(buffer, 4, 2000).data[:, 0], mass / mass.sum())


def test_a_uniform_share():
    batches = many(items(recipes.WITH_UNIFORM_SHARE, priority=ERRORS), 4, 2000, normalize=None)
    mass = (np.abs(ERRORS) + 1e-6) ** 0.6
    assert_frequencies(batches.data[:, 0], law := 0.9 * mass / mass.sum() + 0.1 / 6)
    assert_close(batches.weight, 1 / (6 * law[batches.data]))


@pytest.mark.parametrize(("k", "count"), [(0, 8), (1, 6), (2, 4), (10, 3)])
def test_emphasizing_recent_experience(k, count):
    narrowed = jax.jit(
        functools.partial(recipes.emphasizing_recent, updates=10, num_envs=1, least=3)
    )
    drawn = many(narrowed(items(jr.Recent(8), 8), k), 4, 2000).data
    assert_frequencies(drawn, (np.arange(8) >= 8 - count) / count)


def test_combined_experience_replay():
    batches = many(items(recipes.combined(4)), 4, 2000)
    drawn = np.sort(batches.data)
    assert (drawn[:, -1] == 5).all() and (batches.weight == 1).all()
    assert_frequencies(drawn[:, :-1], np.full(6, 1 / 6))


@pytest.mark.parametrize("level", [-5000, 5000])
def test_priorities_in_log_space(level):
    mass, rescaled = np.array([1, 2, 0, 4, 8, 5]), jax.jit(recipes.rescaled)
    logs = np.float32(level + np.log(mass + 1e-200))
    buffer = rescaled(items(recipes.IN_LOG_SPACE, priority=logs))
    assert_frequencies(many(buffer, 4, 2000).data[:, 0], mass / mass.sum())
    buffer = rescaled(buffer.update_priorities(buffer.peek(6).index, logs[::-1] + 300))
    assert_frequencies(many(buffer, 4, 2000).data[:, 0], mass[::-1] / mass.sum())


def test_counting_replays():
    steps = jr.Step(IDS, None, 0.0 * IDS, LAST, None, extras={"replays": 0 * IDS})
    buffer = jr.transition_buffer(row(steps, 0), 32, num_envs=1, autoreset="same_step")
    buffer, replays = buffer.add(row(steps, np.s_[:, None])), collections.Counter()
    for key in keys(2):
        batch = buffer.sample(key, 256)
        assert batch.data.extras["replays"].tolist() == [
            replays[x] for x in batch.data.obs.tolist()
        ]
        replays.update(batch.data.obs.tolist())
        buffer = jax.jit(recipes.counted)(buffer, batch.index)


def test_many_tasks():
    buffers = recipes.task_buffers(lambda: jr.item_buffer(0, 8), 50)
    buffers = jax.jit(jax.vmap(jr.add))(buffers, np.arange(200).reshape(50, 4))
    drawn = np.array(jax.jit(recipes.from_every_task, static_argnums=2)(buffers, KEY, 64).data)
    assert (drawn // 4 == np.arange(50)[:, None]).all() and len(np.unique(drawn % 4, axis=0)) == 50
    assert_frequencies(drawn % 4, [0.25] * 4)


@pytest.mark.parametrize("batch_size", [256, pytest.param(4, marks=pytest.mark.slow)])
def test_a_cap_on_uses(batch_size):
    buffer, uses = items(recipes.THREE_USES), collections.Counter()
    draw = jax.jit(recipes.distinct, static_argnums=2)
    for key in keys(7):
        batch = draw(buffer, key, batch_size)
        drawn = batch.data[batch.valid].tolist()
        assert len(drawn) == min(batch_size, sum(uses[x] < 3 for x in range(6)))
        uses.update(drawn)
        buffer = buffer.update_priorities(batch.index, batch.weight)
    assert uses == dict.fromkeys(range(6), 3)


def test_retiring_by_version():
    buffer = items(recipes.FRESH_ENOUGH, priority=[0, 0, 1, 2, 2, 3])
    buffer = buffer.update_priorities(buffer.peek(6).index, ERRORS)
    for oldest, first in (0, 0), (2, 3):
        drawn = many(buffer.with_sampler(params=oldest), 4, 2000).data[:, 0]
        assert_frequencies(drawn, (np.arange(6) >= first) / (6 - first))


@pytest.mark.parametrize("worst", [-0.3, -np.inf])
def test_prioritized_level_replay(worst):
    def with_levels(buffer, seeds, scores):
        return buffer.add({"seed": seeds, "score": scores, "played_at": seeds})

    def check(buffer, episode, ranks, staleness):
        after, batch = replayed_levels(buffer, episode)
        by_rank, staleness = 1 / np.array(ranks), np.array(staleness)
        law = 0.7 * by_rank / by_rank.sum() + 0.3 * staleness / staleness.sum()
        assert_frequencies(batch.data["seed"], law)
        assert (jax.vmap(jr.Buffer.get)(after, batch.index).data["played_at"] == episode).all()

    buffer = with_levels(recipes.level_buffer(4), 0, worst)
    check(buffer, 0, [1], [1])
    buffer = with_levels(with_levels(buffer, 1, 0.1), 2, 0.2)
    check(buffer, 6, [3, 2, 1], [6, 5, 4])
    buffer = with_levels(with_levels(buffer, 3, 0.05), 4, -0.1)
    check(buffer, 6, [np.inf, 2, 1, 3, 4], [0, 5, 4, 3, 2])
    buffer = buffer.update_data(buffer.index_of([2]), {"score": np.float32([worst])})
    check(with_levels(buffer, 5, 0.0), 6, [np.inf, 1, np.inf, 2, 4, 3], [0, 5, 0, 3, 2, 1])


@jax.jit
def replayed_levels(buffer, episode):
    return jax.vmap(lambda key: recipes.next_level(buffer, key, episode, 1, 0.3))(keys(8000))


def test_rlpd():
    buffer = recipes.halves(items(jr.Uniform()), jr.item_buffer(0, 8).add(np.arange(6, 8)))
    drawn = jax.jit(recipes.minibatches, static_argnums=(2, 3))(buffer, KEY, 4, 2000).data
    assert ((drawn < 6).sum(1) == 2).all()
    assert_frequencies(drawn[:, 0], [1 / 12] * 6 + [1 / 4] * 2)


def test_geometric_goals_are_renormalized():
    page = {"jax": jax, "jnp": jnp}
    exec(python_blocks(ROOT / "docs" / "reach_goals.md")[-1].partition("\n\n")[0], page)
    left = np.tile(np.arange(51), (4000, 1))
    offsets = np.asarray(jax.jit(page["geometric_offsets"])(KEY, left))
    assert not offsets[:, 0].any()
    for n in 1, 2, 50:
        law = np.append(0, 0.99 ** np.arange(n))
        assert_frequencies(offsets[:, n], law / law.sum())
    assert round(100 * (offsets == left)[:, 1:].mean()) == 8


def test_drq_and_normalized_observations():
    frames = np.random.default_rng(0).integers(256, size=(5, 1, 2, 4, 3), dtype=np.uint8)
    no = np.zeros((5, 1), bool)

    def holding(obs, **options):
        example = jr.Step(jax.tree.map(lambda x: x[0, 0], obs), None, 0.0, False, False)
        buffer = jr.transition_buffer(example, 8, num_envs=1, autoreset="next_step", **options)
        return buffer.add(jr.Step(obs, None, no, no, no))

    buffer = holding(frames, frame_stack=3)
    stack = buffer.get(buffer.index_of([3])).data.obs
    assert (recipes.as_channels(stack) == np.concatenate(frames[1:4], -1)).all()

    buffer = holding({"image": frames}, sampler=jr.Proportional(1.0))
    batch = buffer.get(buffer.index_of(np.arange(4)))
    buffer = buffer.update_priorities(batch.index, np.float32([1, 1, 1, 5]))
    t = recipes.normalized(batch.data, *jax.jit(recipes.moments)(buffer, KEY))
    wanted = ((frames - frames[:4].mean(0)) / (frames[:4].std(0) + 1e-3))[:, 0]
    np.testing.assert_allclose(t.obs["image"], wanted[:-1], atol=0.02)
    np.testing.assert_allclose(t.next_obs["image"], wanted[1:], atol=0.05)
