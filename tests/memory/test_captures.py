"""A step or a transform never goes on silently with a value that has changed."""

import dataclasses
import functools
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxreplay as jr
from jaxreplay._src.memory import captures
from tests.memory.support import STORES, compilations
from tests.memory.test_memory import filled, ids
from tests.support.meshes import make_mesh


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still unless a test moves it. Each look at it takes `tick` seconds."""
    clock = types.SimpleNamespace(now=0.0, tick=0.0)

    def monotonic():
        clock.now += clock.tick
        return clock.now

    monkeypatch.setattr(captures, "monotonic", monotonic)
    return clock


@dataclasses.dataclass
class Agent:
    target: object

    def learn(self, state, batch):
        return state + jnp.sum(self.target), None, None

    def in_a_loop(self, state, batch):
        return jax.lax.fori_loop(0, 1, lambda _, x: x + jnp.sum(self.target), state), None, None

    def transform(self, buffer, batch, key):
        return batch.replace(weight=batch.weight + jnp.sum(self.target))


@pytest.mark.portable
@pytest.mark.parametrize(
    ("method", "old", "new"),
    [
        ("learn", 1.0, 5.0),
        ("learn", np.ones(2000, np.float32), None),  # changed in place
        ("in_a_loop", jnp.ones(3), jnp.arange(3.0)),
    ],
)
def test_a_captured_value_that_changes_is_an_error_and_is_never_adopted(method, old, new):
    memory, agent = filled(), Agent(old)
    total = float(np.sum(old))
    for _ in range(5):
        assert memory.train(getattr(agent, method), 0.0, 4)[0] == total
    if new is None:
        old[1000] = 5
    else:
        agent.target = new
    for _ in range(2):
        assert memory.train(getattr(agent, method), 0.0, 4)[0] == total
    for size in 4, 4, 8:  # the eighth call, which changes nothing and so stays the eighth
        with pytest.raises(ValueError, match=r"step has captured.*in `state`"):
            memory.train(getattr(agent, method), 0.0, size)
    assert filled().train(getattr(agent, method), 0.0, 4)[0] == np.sum(agent.target)


@pytest.mark.parametrize(("trace_takes", "wait"), [(0.0, 1.0), (0.5, 50.0)])
def test_a_change_late_in_a_run_is_seen_before_the_calls_double(trace_takes, wait, clock):
    memory, agent, clock.tick = filled(), Agent(1.0), trace_takes
    for _ in range(64):
        memory.train(agent.learn, 0.0, 4)
    agent.target = 5.0
    clock.now += 0.9 * wait
    memory.train(agent.learn, 0.0, 4)  # too soon for another trace
    clock.now += 0.2 * wait
    for _ in range(2):
        with pytest.raises(ValueError, match="step has captured"):
            memory.train(agent.learn, 0.0, 4)


def test_a_change_is_seen_though_the_state_needs_another_program():
    memory, agent = filled(), Agent(1.0)
    memory.train(agent.learn, 0.0, 4)
    agent.target = 5.0
    with pytest.raises(ValueError, match=r"1\.0 is now float\d+=5\.0"):
        memory.train(agent.learn, jnp.zeros(2), 4)


@pytest.mark.parametrize("store", STORES[:2])
@pytest.mark.first_is_quick
def test_a_transform_that_reads_a_running_mean_is_refused_and_uses_up_no_key(store):
    memory, twin, agent = filled(store=store), filled(), Agent(np.zeros(3))
    memory.sample(4, transform=agent.transform)
    agent.target = np.ones(3)
    with pytest.raises(ValueError, match=r"transform has captured.*functools\.partial"):
        memory.sample(4, transform=agent.transform)
    twin.sample(4)
    assert memory.sample(4).data["id"].tolist() == twin.sample(4).data["id"].tolist()
    assert ids(memory) == list(range(20))


def test_a_step_whose_first_call_fails_can_be_mended():
    def step(state, batch):
        return state, jnp.ones(size), size

    memory, size = filled(), 3
    with pytest.raises(ValueError, match="priorities"):
        memory.train(step, 0.0, 4)
    size = 4
    assert memory.train(step, 0.0, 4)[1].tolist() == [4]


@pytest.mark.portable
def test_correct_programs_are_not_refused():
    weights, key, calls = jnp.eye(16), jax.random.key(1), []

    def loss(scale, x):
        checkify.check(scale > -1, "negative")
        hidden = jax.checkpoint(lambda x: jax.nn.relu(scale * x @ weights))(x)
        return jax.jit(lambda x: x * jax.random.normal(key))(hidden).mean() + jnp.nan * 0

    def step(state, batch):
        calls.append(object())
        jax.debug.callback(lambda _: None, state)
        error, grad = checkify.checkify(jax.grad(loss))(state, batch.data["x"])
        return state, jax.nn.relu(batch.weight), (grad, jax.tree.leaves(error))

    @chex.assert_max_traces(1)
    def once(state, batch):
        return state, None, None

    memory = filled()
    for call in range(1, 9):
        with jax.default_matmul_precision("highest" if call in (2, 3) else None):
            memory.train(step, 1.0, 4)
        with jax.no_tracing(call == 8):
            memory.train(once, 1.0, 4)


def normalized(buffer, batch, key, stats, post, order):
    assert isinstance(order, np.ndarray) and list(stats) == ["mean", "scale"]
    return post((batch.data["x"][:, order] * 0 - stats["mean"]) * stats["scale"])


def shifted(by, x):
    return x + by


def decayed(rate, state, batch):
    return state * rate, None, None


@pytest.mark.portable
def test_the_arrays_of_a_partial_are_traced_and_copied():
    memory, mean = filled(), np.zeros(2)

    def call(value):
        mean[:] = value
        stats, post = {"mean": mean, "scale": 2}, functools.partial(shifted, jnp.int32(value))
        transform = functools.partial(normalized, stats=stats, post=post, order=np.arange(2))
        result = memory.sample(4, transform=transform)
        state, _ = memory.train(functools.partial(decayed, mean), jnp.ones(2), 4)
        mean[:] = -1
        return np.unique(result).tolist(), np.asarray(state).tolist()

    assert call(1) == ([-1], [1, 1])
    with compilations() as seen:
        assert [call(x) for x in (2, 3, 4)] == [([-x], [x, x]) for x in (2, 3, 4)]
    assert not seen


def rewarded(steps, scale):
    return {"reward": scale * steps.obs.sum((1, 2)), "extras": steps.extras + 1}


@pytest.mark.parametrize("store", ["compressed", *STORES[:3]])
@pytest.mark.first_is_quick
def test_map_data_rewrites_every_step_and_new_arguments_compile_nothing(store, stores, monkeypatch):
    monkeypatch.setattr("jaxreplay._src.memory.mapping._MOST_ROWS", 4)
    obs = np.arange(1, 14, dtype=np.float32)[:, None, None] * np.ones(16, np.float32)
    steps = jr.Step(obs, None, *np.zeros((2, 13, 1)), None, extras=obs)
    example, options = jax.tree.map(lambda x: x[0, 0], steps), {"n_step": 2, "frame_stack": 2}
    options |= {"num_envs": 1, "autoreset": "same_step", "gamma": 1.0, "store": stores(store)}
    memory = jr.ReplayMemory(jr.transition_buffer, example, 14, **options)
    memory.add(jax.tree.map(lambda x: x[:12], steps))
    memory.map_data(rewarded, 1.0)
    with compilations() as seen:
        memory.map_data(rewarded, 1 / 16)
    assert not seen
    memory.add(jax.tree.map(lambda x: x[12:], steps))
    got = memory.get(memory.index_of(np.arange(11))).data
    assert got.reward.tolist() == [(2 * t - 1) + (2 * t + 1) for t in range(1, 12)]
    assert (got.extras == obs[:11, 0] + 2).all()


def test_map_data_sees_what_its_function_has_captured_and_a_refusal_changes_nothing():
    def relabel(items):
        return {"id": items["id"] + offset}

    memory = filled(3)
    for offset in 10, 100, 1000:  # noqa: B007
        memory.map_data(relabel)
    with pytest.raises(ValueError, match="nope"):
        memory.map_data(lambda items: {"nope": items["id"]})
    assert memory.peek(3).data["id"].tolist() == [1110, 1111, 1112]


@pytest.mark.slow
def test_map_data_reaches_every_shard():
    memory = jr.ReplayMemory(jr.sharded, jr.item_buffer, 0, 8, mesh=make_mesh((2,)))
    memory.add(np.arange(5))
    memory.map_data(lambda items, by: items + by, 10)
    memory.add(5)
    items, mask = jax.device_get(memory.contents())
    assert sorted(items[mask]) == [5, 10, 11, 12, 13, 14]


@pytest.mark.portable
@pytest.mark.parametrize("form", ["function", "partial", "method"])
def test_a_change_is_seen_through_the_users_jit(form):
    def learn(name, state, batch):
        return state + targets[name], None, None

    class Learner(str):
        step = jax.jit(learn, static_argnums=0)

    step = {
        "function": jax.jit(functools.partial(learn, "a")),
        "partial": functools.partial(jax.jit(learn, static_argnums=0), "a"),
        "method": Learner("a").step,
    }[form]
    memory, targets = filled(), {"a": 1.0}
    assert [memory.train(step, 0.0, 4)[0] for _ in range(3)] == [1, 1, 1]
    targets["a"] = 2.0
    with pytest.raises(ValueError, match="step has captured"):
        memory.train(step, 0.0, 4)


def test_map_data_refuses_a_jitted_function_whose_captured_value_has_changed():
    memory, offset = filled(3), 10
    relabel = jax.jit(lambda items: {"id": items["id"] + offset})
    memory.map_data(relabel)
    offset = 100
    with pytest.raises(ValueError, match="fn has captured"):
        memory.map_data(relabel)
