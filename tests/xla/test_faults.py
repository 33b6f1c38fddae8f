"""Programs and their scratch memory stay in proportion to what was asked."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from tests.support.hlo import compiled

KEY = jax.random.key(0)
SAMPLERS = pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Proportional()], ids=type)


def equations(function, *args):
    """In the traced program, with each inner function counted once."""
    sizes = {}

    def visit(jaxpr):
        if id(jaxpr) not in sizes:
            sizes[id(jaxpr)] = len(jaxpr.eqns)
            for equation in jaxpr.eqns:
                for inner in jax.tree.leaves(list(equation.params.values())):
                    inner = getattr(inner, "jaxpr", inner)
                    if isinstance(inner, jax.extend.core.Jaxpr):
                        visit(inner)

    visit(jax.make_jaxpr(function)(*args).jaxpr)
    return sum(sizes.values())


def scratch_of_add(make, items):
    """In bytes, by the compiler's own account. Nothing is allocated."""
    add = compiled(jr.add, jax.eval_shape(make), items, donate_argnums=0)
    return add.memory_analysis().temp_size_in_bytes


def steps(*shape):
    obs, flags = np.arange(np.prod(shape), dtype=np.float32).reshape(shape), np.zeros(shape, bool)
    return jr.Step(obs, flags, np.ones(shape, np.float32), flags, flags)


def transitions(capacity, num_envs=1, **options):
    return jr.transition_buffer(
        steps(), capacity, num_envs=num_envs, autoreset="same_step", **options
    )


def learn(buffer, key):
    batch = buffer.sample(key, 4)
    return buffer.update_priorities(batch.index, batch.data)


def learn_and_log(buffer, key):
    logged = buffer.sample(key, 2)
    return learn(buffer, key + logged.data[0].astype(key.dtype))


def add_and_learn(buffer, key):
    return learn(buffer.add(1.0), key)


@pytest.mark.parametrize("round_", [learn, learn_and_log, add_and_learn])
def test_an_unrolled_loop_grows_linearly(round_):
    def size(rounds):
        def loop(buffer, key):
            for _ in range(rounds):
                buffer = round_(buffer, key)
            return buffer.add(1.0)

        buffer = jr.item_buffer(0.0, 16, sampler=jr.Proportional())
        return equations(loop, buffer, jax.random.PRNGKey(0))

    short, middle, long = size(4), size(8), size(24)
    assert (long - middle) / 16 <= 1.1 * (middle - short) / 4


def test_a_long_return_takes_no_longer_program_and_is_right():
    def draw(n_step):
        buffer = transitions(2048, n_step=n_step, gamma=0.999)
        return buffer.add(steps(1500, 1)).sample(KEY, 256).data

    assert equations(lambda: draw(1000)) <= 1.2 * equations(lambda: draw(50))
    t = jax.jit(lambda: draw(1000))()
    np.testing.assert_array_equal(t.next_obs, t.obs + 1000)
    np.testing.assert_allclose(t.reward, (0.999 ** np.arange(1000)).sum(), rtol=1e-4)
    np.testing.assert_allclose(t.discount, 0.999**1000, rtol=1e-4)


@SAMPLERS
def test_a_large_add_needs_a_small_multiple_of_its_input(sampler):
    rollout = jax.ShapeDtypeStruct((1000, 1000), jnp.float32)
    make = lambda: jr.sequence_buffer(  # noqa: E731
        0.0, 4_000_000, num_envs=1000, length=1000, sampler=sampler
    )
    assert scratch_of_add(make, rollout) <= 20 * 4 * rollout.size


def test_many_environments_cost_no_more_without_priorities():
    def scratch(sampler):
        make = lambda: transitions(2**20, 8192, n_step=50, sampler=sampler)  # noqa: E731
        return scratch_of_add(make, steps(8192))

    assert scratch(jr.Uniform()) <= scratch(jr.Proportional()) <= 20e6


def updates_of_large_arrays(function, *args):
    """For each write into an array of 2**20 elements or more, how many rows it writes."""
    found = []

    def visit(jaxpr):
        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, [x.aval for x in equation.invars]
            if name.startswith(("scatter", "dynamic_update")) and operands[0].size >= 2**20:
                found.append(operands[1].size if name.startswith("scatter") else 1)
            for inner in jax.tree.leaves(list(equation.params.values())):
                if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                    visit(inner)

    visit(jax.make_jaxpr(function)(*args).jaxpr)
    return found


@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Proportional(), jr.RankBased()], ids=type)
@pytest.mark.parametrize("storage", ["items", "transitions", "sequences", "reservoir"])
def test_no_write_is_of_a_single_row(storage, sampler):
    """On jaxlib 0.11.1 such a write takes time in proportion to the array."""
    example, one = {"action": np.zeros(16, np.float32)}, {"action": np.zeros((1, 16), np.float32)}
    makers = {
        "items": lambda: jr.item_buffer(example, 2**20, sampler=sampler),
        "transitions": lambda: transitions(2**20, sampler=sampler, frame_stack=2),
        "sequences": lambda: jr.sequence_buffer(
            example, 2**20, num_envs=1, length=1, sampler=sampler
        ),
        "reservoir": lambda: jr.item_buffer(
            example, 2**20, sampler=sampler, evict="reservoir", key=KEY
        ),
    }

    def step(buffer):
        buffer = buffer.add(steps(1) if storage == "transitions" else one)
        batch = buffer.sample(KEY, 1)
        action = batch.data.action if storage == "transitions" else batch.data["action"]
        buffer = buffer.update_priorities(batch.index, batch.weight)
        return buffer.update_data(batch.index, {"action": action})

    rows = updates_of_large_arrays(step, jax.eval_shape(makers[storage]))
    assert rows and min(rows) >= 2


PASSES = {
    "contents": lambda buffer: buffer.contents()[1].sum(),
    "stats": lambda buffer: buffer.stats()["size"],
    "epoch": lambda buffer: buffer.epoch(KEY, 64).slot.shape[0],
    "get": lambda buffer: buffer.get(buffer.index_of(jnp.arange(2**18))).valid[:8].sum(),
}


@pytest.mark.portable
@pytest.mark.parametrize("name", PASSES)
def test_a_pass_over_all_slots_is_not_kept_alive_by_a_later_add(name):
    def log_and_add(buffer, row):
        logged = PASSES[name](buffer)
        return buffer.add(row), logged

    row = np.zeros(256, np.float32)  # 268 MB in all
    buffer = jax.eval_shape(lambda: jr.item_buffer(row, 2**18, sampler=jr.Proportional()))
    program = compiled(log_and_add, buffer, row, donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < (2e6 if name == "contents" else 1e5)
