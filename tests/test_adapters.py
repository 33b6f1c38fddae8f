"""The recipes of docs/connect_environments.md, on real environments."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from tests.support.draws import keys, row
from tests.support.pages import ROOT, python_blocks

ENVS = 2
RECIPES = {}
for block in python_blocks(ROOT / "docs" / "connect_environments.md"):
    exec(block, RECIPES)


def transitions(steps, autoreset, masks=None, **options):
    """All that can be drawn, with gamma 0.5."""
    envs = len(steps[0].terminated)
    buffer = jr.transition_buffer(
        row(steps[0], 0), 500, num_envs=envs, autoreset=autoreset, gamma=0.5, **options
    )
    for step, mask in zip(steps, masks or [None] * len(steps), strict=True):
        buffer = buffer.add(step, mask=mask)
    top = jax.device_get(buffer.top(500))
    return row(top.data, top.valid)


def check_cartpole(t, count):
    """A cart moves by its speed, so this fails for a transition that spans a reset."""
    assert len(t.obs) == count and (t.discount == 0.5).all() and (t.reward == 1).all()
    np.testing.assert_allclose(t.next_obs[:, 0], t.obs[:, 0] + 0.02 * t.obs[:, 1], atol=1e-6)


def gymnasium_steps(envs, recipe):
    (obs, _), steps, action = envs.reset(), [], np.ones(ENVS, int)
    for _ in range(12):
        result = envs.step(action)
        steps.append(RECIPES[recipe](obs, action, result))
        obs = result[0]
    return steps


class Nested(gym.ObservationWrapper):
    """CartPole in a Dict that holds a Tuple as long as the batch of environments."""

    def __init__(self, env):
        super().__init__(env)
        half = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        spaces = {"side": gym.spaces.Discrete(2), "halves": gym.spaces.Tuple((half, half))}
        self.observation_space = gym.spaces.Dict(spaces)

    def observation(self, obs):
        return {"side": int(obs[0] > 0), "halves": (obs[:2], obs[2:])}


def unnested(t):
    for obs in t.obs, t.next_obs:
        assert (obs["side"] == (obs["halves"][0][:, 0] > 0)).all()
    return t.replace(obs=np.hstack(t.obs["halves"]), next_obs=np.hstack(t.next_obs["halves"]))


SPACES = pytest.mark.parametrize(
    ("wrap", "unwrap"), [(gym.Wrapper, lambda t: t), (Nested, unnested)], ids=["box", "nested"]
)


@SPACES
@pytest.mark.parametrize(
    ("mode", "recipe", "count"),
    [("NextStep", "from_gymnasium", 18), ("SameStep", "from_gymnasium_same_step", 24)],
)
def test_gymnasium(mode, recipe, count, wrap, unwrap):
    options = {"wrappers": [wrap], "max_episode_steps": 3}
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", {"autoreset_mode": mode}, **options)
    envs.reset(seed=0)
    t = transitions(gymnasium_steps(envs, recipe), envs.metadata["autoreset_mode"])
    check_cartpole(unwrap(t), count)


def test_gymnasiums_windows_hold_no_dummy_step():
    envs = gym.make_vec("CartPole-v1", ENVS, max_episode_steps=3)
    steps = gymnasium_steps(envs, "from_gymnasium")
    buffer = RECIPES["gymnasium_windows"](envs, row(steps[0], 0), 32, length=3, align="episode")
    top = buffer.add(jax.tree.map(lambda *xs: np.stack(xs), *steps)).top(32)
    assert top.valid.sum() == 18 and (top.data.reward == top.in_episode).all()


@pytest.mark.slow
def test_atari():
    pytest.importorskip("ale_py")
    envs, memory = RECIPES["recorded_atari"]("pong", ENVS, 100)
    first = envs.reset(seed=0)[0]
    envs.step(np.zeros(ENVS, int)), envs.reset()
    assert first.shape == (ENVS, 1, 84, 84, 4)
    np.testing.assert_array_equal(memory.get(memory.index_of([0])).data.obs[0], first[0])


@SPACES
def test_gym_make(wrap, unwrap):
    env, steps = wrap(gym.make("CartPole-v1", max_episode_steps=3)), []
    obs, _ = env.reset(seed=0)
    for _ in range(12):
        result = env.step(1)
        steps.append(RECIPES["from_gym_make"](obs, 1, result))
        obs = env.reset()[0] if result[3] else result[0]
    check_cartpole(unwrap(transitions(steps, "manual")), 12)


def test_gymnasium_stacks_frames_on_the_first_axis_and_we_on_the_last():
    env = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3, padding_type="zero")
    first, theirs = env.reset(seed=0)[0][-1], env.step(0)[0]
    history = jr.frame_history(first[None], 3, autoreset="manual").push(theirs[-1:], False)
    np.testing.assert_array_equal(jnp.moveaxis(history.stack, -1, 1), theirs[None])


def test_gymnax():
    gymnax = pytest.importorskip("gymnax", reason="needs gymnax, which caps the version of JAX")
    env, params = gymnax.make("CartPole-v1")
    params, steps, action = params.replace(max_steps_in_episode=3), [], jnp.ones(ENVS, int)
    obs, state = jax.vmap(env.reset)(keys(ENVS))
    for t in range(12):
        result = jax.vmap(env.step, (0, 0, 0, None))(keys(ENVS, t), state, action, params)
        steps.append(RECIPES["from_gymnax"](obs, action, result))
        obs, state = result[:2]
    check_cartpole(transitions(steps, "same_step"), 24)


@pytest.mark.adapters
def test_envpool():
    import envpool

    envs = envpool.make_gymnasium("CartPole-v1", num_envs=ENVS, max_episode_steps=3)
    check_cartpole(transitions(gymnasium_steps(envs, "from_gymnasium"), "next_step"), 18)


@pytest.mark.adapters
def test_asynchronous_envpool():
    import envpool

    envs = envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2, max_episode_steps=3)
    obs, action, sent = np.zeros((4, 4), np.float32), np.ones(4, int), np.zeros(4, bool)
    steps, masks = [], []
    envs.async_reset()
    for _ in range(40):
        result = envs.recv()
        step, mask = RECIPES["from_envpool_async"](obs.copy(), action, sent, result)
        steps.append(step), masks.append(mask)
        came = result[-1]["env_id"]
        obs[came], sent[came] = result[0], True
        envs.send(action[came], came)
    # All but an environment's last step can be drawn, unless they are dummies: every fourth.
    count = sum(t % 4 != 3 for taken in np.sum(masks, 0) for t in range(taken - 1))
    check_cartpole(transitions(steps, "next_step", masks), count)


@pytest.mark.adapters
def test_brax():
    from brax import envs

    env, steps = envs.create("fast", episode_length=3, batch_size=ENVS), []
    state, action = env.reset(jax.random.PRNGKey(0)), jnp.ones((ENVS, 1))
    for _ in range(12):
        after = jax.jit(env.step)(state, action)
        steps.append(RECIPES["from_brax"](state, action, after))
        state = after
    t = transitions(steps, "same_step")
    assert len(t.obs) == 16 and (t.discount == 0.5).all()  # each episode loses its third step
    assert (t.next_obs > t.obs).all()  # it only accelerates, until a reset


@pytest.mark.adapters
@pytest.mark.parametrize("full_reset", [False, True])
def test_playground(full_reset):
    from mujoco_playground import registry, wrapper

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    env, steps = wrapper.wrap_for_brax_training(env, episode_length=3, full_reset=full_reset), []
    state = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), ENVS))
    step, action = jax.jit(env.step), jnp.ones((ENVS, 1))
    for _ in range(12):
        after = step(state, action)
        steps.append(RECIPES["from_playground"](state, action, after, 3))
        state = after
    assert state.done.all() and state.info["truncation"].any() != full_reset
    t = transitions(steps, "same_step")
    assert len(t.obs) == 16 and (t.discount == 0.5).all()  # Each episode loses its third step.
    assert (t.next_obs[:, 3] > t.obs[:, 3]).all()  # The cart only accelerates, until a reset.


def jumanji_steps(name, time_limit, policy):
    import jumanji
    from jumanji.wrappers import AutoResetWrapper

    env = AutoResetWrapper(jumanji.make(name, time_limit=time_limit), next_obs_in_extras=True)
    (state, before), steps, step = jax.vmap(env.reset)(keys(ENVS)), [], jax.jit(jax.vmap(env.step))
    for _ in range(12):
        action = policy(before.observation.action_mask)
        state, after = step(state, action)
        steps.append(RECIPES["from_jumanji"](before, action, after))
        before = after
    return steps


@pytest.mark.adapters
def test_jumanji():
    t = transitions(jumanji_steps("Snake-v1", 3, lambda legal: legal.argmax(1)), "same_step")
    last = t.obs.step_count == 2  # Snake reports its time limit as a termination
    assert len(last) == 24 and ((t.discount == 0) == last).all()
    assert (t.next_obs.step_count == t.obs.step_count + ~last).all()


@pytest.mark.adapters
def test_jumanji_with_several_agents():
    steps = jumanji_steps("Connector-v3", 6, lambda legal: (legal * jnp.arange(5)).argmax(2))
    t = transitions(steps, "same_step")
    assert t.reward.shape == t.discount.shape == (24, 10)
    assert (t.next_obs.step_count == t.obs.step_count + 1).all()  # Its time limit truncates.
    blocked = ~t.next_obs.action_mask[:, :, 1:].any(2)
    assert blocked.any() and (t.discount == np.where(blocked, 0, 0.5)).all()


@pytest.mark.adapters
def test_jaxmarl():
    import jaxmarl
    from jaxmarl.environments.smax import map_name_to_scenario

    env, steps = jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario("3m")), []
    (obs, state), step = jax.jit(jax.vmap(env.reset))(keys(ENVS)), jax.jit(jax.vmap(env.step))
    for t in range(60):  # The team shoots at the first enemy and never moves, so it dies off.
        actions = {agent: jnp.full(ENVS, 5) for agent in env.agents}
        result = step(keys(ENVS, t), state, actions)
        recorded = RECIPES["from_jaxmarl"](obs, actions, result)
        steps.append(jax.device_get(recorded.replace(extras=(jnp.full(ENVS, t), jnp.arange(ENVS)))))
        obs, state = result[:2]

    def naive(agent, time, env):
        total, discount = 0.0, 1.0
        for step in steps[time : time + 3]:
            total += discount * step.reward[agent][env]
            discount *= 0.5 * step.discount[agent][env] * ~step.terminated[env]
        return total + discount * 8

    t = transitions(steps, "same_step", n_step=3)
    target = t.target({agent: np.full(len(t.extras[0]), 8.0) for agent in env.agents})
    for agent in env.agents:
        expected = [naive(agent, *place) for place in zip(*t.extras, strict=True)]
        np.testing.assert_allclose(target[agent], expected, rtol=1e-5)
    discounts = np.stack(list(t.discount.values()))
    assert ((discounts == 0).any(0) & (discounts > 0).any(0)).any()  # Some died before the others.
    assert any(step.terminated.any() for step in steps) and t.reward["ally_0"].any()


@pytest.mark.adapters
def test_pgx():
    import pgx
    from pgx.experimental import auto_reset

    env, steps = pgx.make("tic_tac_toe"), []
    state, step = jax.vmap(env.init)(keys(ENVS)), jax.jit(jax.vmap(auto_reset(env.step, env.init)))
    for t in range(14):  # taking the first free square, the first player wins in 7 moves
        action = state.legal_action_mask.argmax(1)
        after = step(state, action, keys(ENVS, t))
        steps.append(RECIPES["from_pgx"](state, action, after))
        state = after
    t = transitions(steps, "same_step")
    wins = t.action == 6
    assert len(wins) == 28 and (t.reward == wins).all()
    assert (t.discount == np.where(wins, 0, -0.5)).all()


@pytest.mark.adapters
def test_dm_env():
    import dm_env

    episodes = [
        dm_env.restart(10), dm_env.transition(1.0, 11), dm_env.truncation(2.0, 12),
        dm_env.restart(20), dm_env.termination(3.0, 21), dm_env.restart(30),
    ]  # fmt: skip
    steps = [RECIPES["from_dm_env"](episodes[i], 0, episodes[i + 1]) for i in range(5)]
    t = transitions(steps, "next_step")
    found = sorted(zip(t.obs, t.reward, t.discount, t.next_obs, strict=True))
    assert found == [(10, 1, 0.5, 11), (11, 2, 0.5, 12), (20, 3, 0, 20)]
