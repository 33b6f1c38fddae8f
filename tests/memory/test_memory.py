"""What a memory adds to a buffer: waiting adds, keys, `train`, threads and interrupts."""

import copy
import functools
import gc
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.xla.compat import one_thread_options
from tests.memory.support import STORES, assert_same, compilations

EXAMPLE = {"id": np.int32(0), "x": np.zeros(16, np.float32)}


def item(id):
    return {"id": id, "x": np.float32(np.multiply.outer(id, np.ones(16)))}


def filled(n=20, capacity=64, **options):
    memory = jr.ReplayMemory(
        jr.item_buffer, EXAMPLE, capacity, sampler=jr.Proportional(), **options
    )
    for id in range(n):
        memory.add(item(id))
    return memory


def ids(memory):
    items, mask = jax.device_get(memory.contents())
    assert (items["x"] == items["id"][:, None]).all()
    return items["id"][mask].tolist()


def learn(total, batch):
    return total + batch.data["x"].mean(), batch.data["id"] + total, batch.data["id"]


@pytest.mark.portable
def test_add_has_copied_its_input():
    memory, reused = filled(0), item(np.zeros((), np.int32))
    for id in range(50):
        reused["id"][...], reused["x"][...] = id, id
        memory.add(reused)
        if id % 7 == 0:
            memory.sample(4)
    assert (ids(memory), len(memory), memory.added) == (list(range(50)), 50, 50)


@pytest.mark.parametrize(
    ("wrong", "options"),
    [
        ({"id": 1, "x": np.zeros(15, np.float32)}, {}),
        ({"id": 1, "x": np.zeros((1, 16), np.float32)}, {}),
        ({"id": 1, "x": 0.0}, {}),
        ({"id": 1, "x": np.full(16, 1e39)}, {}),
        ({"id": 1}, {}),
        ({**item(1), "y": 0}, {}),
        *(({**item(1), "id": id}, {}) for id in (1.5, 2**31, np.array(-(2**40)), None, "1")),
        ({**item(1), "id": np.uint32(1)}, {}),
        (item(1), {"mask": 2}),
        (item(1), {"mask": [True]}),
        (item(1), {"priority": [1.0, 2.0]}),
        (item(1), {"pool": "a"}),
    ],
)
def test_a_wrong_add_is_refused_as_a_buffer_would_and_nothing_is_lost(wrong, options):
    with pytest.raises((TypeError, ValueError)) as pure:
        jr.item_buffer(EXAMPLE, 64).add(wrong, **options)
    memory = filled(3)
    with pytest.raises(pure.type) as ours:
        memory.add(wrong, **options)
    assert str(ours.value) == str(pure.value)
    memory.add(item(3))
    assert (ids(memory), memory.added) == ([0, 1, 2, 3], 4)


@pytest.mark.portable
@pytest.mark.parametrize("store", STORES[:2])
def test_every_dtype_arrives(store):
    def one(t):
        dtypes = bool, np.uint8, np.int16, np.uint32, np.float16, jnp.bfloat16, np.complex64
        arrays = [((np.arange(70) + t) % 5).astype(dtype) for dtype in dtypes]
        loose = [t % 2 == 0, np.float64(t), [t, -t], jnp.full(2, t), np.arange(3) * t, np.zeros(0)]
        return {"arrays": arrays, "loose": loose, "nan": np.nan, "key": jax.random.key(t)}

    example = one(0)
    example["loose"][2] = np.zeros(2, np.int8)
    memory = jr.ReplayMemory(jr.item_buffer, example, 4, store=store)
    buffer = jr.item_buffer(example, 4)
    for t in range(3):
        memory.add(one(t))
        buffer = buffer.add(one(t))
    got, wanted = memory.peek(3).data, buffer.peek(3).data
    assert (got.pop("key") == wanted.pop("key")).all()
    assert_same(got, wanted)


def test_a_single_environment_needs_no_axis():
    example = jr.Step(np.zeros(1, np.uint8), 0, 0.0, False, False)
    memory = jr.ReplayMemory(jr.transition_buffer, example, 8, num_envs=1, autoreset="next_step")
    memory.add(jr.Step([1], 0, 0.5, False, False))
    memory.add(jr.Step(np.uint8([2]), np.int64(0), 1, 0, 0))
    memory.add(jr.Step([[3]], [0], [1.5], [False], [False]))
    memory.add(jr.Step([4], 0, 2.0, False, False), mask=True, priority=1.0)
    steps, mask = memory.contents()
    assert steps.obs[mask].tolist() == [[1], [2], [3], [4]]
    assert steps.reward[mask].tolist() == [0.5, 1, 1.5, 2]


@pytest.mark.parametrize("store", STORES[:2])
@pytest.mark.first_is_quick
def test_large_adds_keep_their_place_and_no_memory(store):
    frames = np.zeros((64, 128, 128), np.uint8)  # 1 MiB
    memory = jr.ReplayMemory(jr.item_buffer, frames[0], 128, store=store)

    def add_some():
        for value in range(16):
            memory.add(frames + value)
            memory.add(frames[:0])
            memory.add(frames[0] + 99)
        assert memory.peek(128).data[:, 0, 0].tolist() == [14] * 62 + [99] + [15] * 64 + [99]

    add_some()
    tracemalloc.start()
    try:
        add_some()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 3 * frames.nbytes


def test_compilations_are_few_whatever_the_calls():
    rng = np.random.default_rng(0)
    memory = jr.ReplayMemory(jr.item_buffer, 0.0, 333)
    with compilations() as seen:
        for t in range(200):
            for _ in range(rng.integers(6)):
                memory.add(np.zeros(rng.integers(1, 65)))
            memory.sample(8, beta=t / 200, transform=functools.partial(scaled, by=2))
    # There are two sizes of add, of which one can also go in a scan.
    assert 0 < len(seen) <= 4
    assert len(memory) == 333


def scaled(buffer, batch, key, by):
    return batch.replace(data=batch.data * by)


def test_keys_follow_the_seed_and_never_repeat():
    def draws(seed):
        memory = filled(seed=seed)
        return [tuple(memory.sample(8).data["id"].tolist()) for _ in range(5)]

    assert draws(1) == draws(1)
    assert len({*draws(0), *draws(1)}) == 10


@pytest.mark.portable
@pytest.mark.parametrize("store", STORES[:2])
def test_train_is_the_loop_written_out(store):
    memory, twin, total, wanted = filled(store=store), filled(), jnp.float32(0), []
    for _ in range(4):
        batch = twin.sample(4, beta=0.5)
        total, errors, aux = learn(total, batch)
        twin.update_priorities(batch.index, errors)
        wanted.append(aux)
    state, first = memory.train(learn, jnp.float32(0), 4, beta=0.5)
    state, rest = memory.train(learn, state, 4, updates=3, beta=0.5)
    assert_same((state, first, rest), (total, wanted[0][None], jnp.stack(wanted[1:])))
    index = twin.peek(20).index
    assert_same(memory.priorities(index), twin.priorities(index))


def test_the_number_of_waiting_adds_compiles_nothing():
    memory, state = filled(1, capacity=65), jnp.float32(0)
    with compilations() as seen:
        for waiting in (1, 0, 5, 16):
            for _ in range(waiting):
                memory.add(item(1))
            state, _ = memory.train(count_up, state, 4)
    assert (len(seen), memory.added) == (2, 23)  # the draw, and the learner


@pytest.mark.parametrize("store", STORES[:2])
def test_several_updates_without_priorities_are_the_loop_written_out(store):
    memory, twin = (jr.ReplayMemory(jr.item_buffer, EXAMPLE, 64, store=store) for _ in range(2))
    for each in memory, twin:
        each.add(item(np.arange(50)))
    _, drawn = memory.train(learn, 0.0, 4, updates=3)
    assert drawn.tolist() == [twin.sample(4).data["id"].tolist() for _ in range(3)]
    assert_same(memory.sample(4), twin.sample(4))


def test_every_draw_and_every_transform_has_a_key_of_its_own():
    def with_keys(buffer, batch, key):
        return batch.data["id"], buffer.sample(key, 8).data["id"]

    memory = filled()
    orders = [memory.epoch(64).slot[0, :8] for _ in range(2)]
    drawn = [x for _ in range(2) for x in memory.sample(8, transform=with_keys)]
    assert len({tuple(x.tolist()) for x in orders + drawn}) == 6


@pytest.mark.parametrize("values", [(1, 1.0, True), (0.0, -0.0), ((1,), (1.0,))])
def test_partials_that_are_equal_but_not_the_same(values):
    def constant(buffer, batch, key, by):
        return jnp.asarray(by)

    memory = filled(1)
    for value in values:
        got = memory.sample(1, transform=functools.partial(constant, by=value))
        assert (got.dtype, str(got)) == (jnp.asarray(value).dtype, str(jnp.asarray(value)))


@pytest.mark.portable
@pytest.mark.parametrize("store", STORES[:2])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e5m2])
def test_nans_keep_their_bits(dtype, store):
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    bits = (np.iinfo(unsigned).max - np.arange(70)).astype(unsigned)
    example = {"large": bits.view(dtype), "small": bits[:3].view(dtype)}
    memory = jr.ReplayMemory(jr.item_buffer, example, 300, store=store)
    for _ in range(290):  # some in a scan, and some not
        memory.add(example)
    for got in jax.device_get(memory.peek(290).data).values():
        assert (got.view(unsigned) == bits[: got.shape[1]]).all()


def test_a_numpy_state_is_copied():
    memory, state = filled(), np.zeros(2**18 + 16, np.float32)
    state = state[-state.ctypes.data % 64 // 4 :]  # JAX borrows an array that is aligned so

    def slow(state, batch):
        late = jnp.sort(jnp.sin(jnp.arange(2**17) * batch.weight[0]))[0]
        return state + (late > 2), None, None

    for value in range(6):
        state[:] = value
        result, _ = memory.train(slow, state, 4)
        state[:] = -1
        assert result.min() == value


def test_priorities_may_be_donated_once_they_are_handed_over():
    memory = filled(4)
    index, errors = memory.peek(4).index, jnp.arange(4.0) + 5
    memory.update_priorities(index, errors)
    for array in errors, index.slot:
        array.delete()
    assert memory.priorities(memory.peek(4).index).tolist() == [5, 6, 7, 8]


@pytest.mark.portable
@pytest.mark.parametrize("store", STORES[:2])
def test_debugging_options_work(store):
    def with_floats(total, batch):
        return total + float(batch.weight[0]), batch.weight, None

    memory = filled(store=store)
    with jax.disable_jit():
        assert memory.train(with_floats, 0.0, 4, updates=2)[0] == 2
    errors = np.ones(4, np.float32)
    with jax.transfer_guard("disallow"):
        memory.add(item(20))
        memory.train(learn, 0.0, 4, beta=np.float32(0.5))
        memory.update_priorities(memory.sample(4).index, errors)
        assert len(memory) == 21
    with jax.debug_nans():
        memory.add({"id": 21, "x": np.full(16, np.nan, np.float32)})
        assert len(memory) == 22


def test_the_users_disabled_passes_stay_disabled(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_disable_hlo_passes=algsimp,cse --other")
    passes = one_thread_options.__wrapped__().get("xla_disable_hlo_passes", "algsimp,cse,")
    assert passes.startswith("algsimp,cse,")


def count_up(state, batch):
    return state + 1, None, None


def fail(error, *_):
    raise error


def late_failure(total, batch):
    shape = jax.ShapeDtypeStruct((4,), np.float32)
    return total, jax.pure_callback(functools.partial(fail, KeyError), shape, batch.weight), None


@pytest.mark.portable
@pytest.mark.parametrize("store", STORES[:2])
@pytest.mark.parametrize(
    ("step", "error"),
    [
        (functools.partial(fail, KeyboardInterrupt), KeyboardInterrupt),
        (functools.partial(fail, ZeroDivisionError), ZeroDivisionError),
        (lambda state, batch: (state, None), TypeError),
        (lambda state, batch: (state, batch.weight.mean(), None), ValueError),
        (late_failure, Exception),
    ],
    ids=["interrupt", "exception", "pair", "scalar", "callback"],
)
def test_a_failure_in_train_leaves_the_contents(step, error, store):
    memory, state = filled(store=store), jnp.float32(0)
    with pytest.raises(error):
        jax.block_until_ready(memory.train(step, state, 4, updates=2))
    memory.add(item(20))
    memory.train(learn, state, 4)
    assert ids(memory) == list(range(21))


def test_a_nan_under_debug_nans_leaves_the_contents():
    memory = filled()
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        memory.train(lambda state, batch: (state / state, None, None), jnp.float32(0), 4)
    assert ids(memory) == list(range(20))


@pytest.mark.parametrize("store", STORES)
def test_threads_lose_and_tear_nothing(store, stores):
    memory, done = filled(1, 4096, store=stores(store)), threading.Event()

    def act(actor):
        for id in range(1000 * actor + 1, 1000 * actor + 1001):
            memory.add(item(id))

    def torn(count, batch):
        wrong = batch.data["x"] != batch.data["id"][:, None].astype(jnp.float32)
        return count + wrong.sum(), batch.weight, None

    def train():
        count = jnp.int32(0)
        while not done.is_set():
            count, _ = memory.train(torn, count, 8)
            count, _, _ = torn(count, batch := memory.sample(8))
            memory.update_priorities(batch.index, batch.weight)
        return count

    memory.train(torn, jnp.int32(0), 8)  # compiled now, so that it runs beside the actors
    memory.sample(8)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as threads:
        learner = threads.submit(train)
        try:
            list(threads.map(act, range(3)))
        finally:
            done.set()
            sys.setswitchinterval(interval)
    assert learner.result() == 0
    held = ids(memory)
    assert sorted(held) == list(range(3001))
    for actor in range(3):
        own = [id for id in held if (id - 1) // 1000 == actor]
        assert own == sorted(own)


def test_what_a_memory_hands_out_or_is_given_outlives_its_calls():
    pools = {name: jr.item_buffer(EXAMPLE, 64).add(item(7)) for name in "ab"}
    memory = jr.ReplayMemory(jr.mixture, pools, {"a": 1, "b": 1})
    snapshot, batch, stats = memory.snapshot(), memory.sample(4), memory.stats()
    memory.add(item(8), pool="a")
    memory.with_pool("b", pools["a"])
    memory.clear()
    assert (pools["a"].size, snapshot.size, stats["size"], len(memory)) == (1, 2, 2, 0)
    assert batch.data["id"].tolist() == [7] * 4


@pytest.mark.parametrize("store", STORES[:2])
@pytest.mark.parametrize(
    "call", [lambda m, x: m.sample(4), lambda m, x: m.add(item(0)), lambda m, x: len(m)]
)
def test_it_is_refused_under_jit(call, store):
    memory = filled(3, store=store)
    with pytest.raises(TypeError, match=r"memory\.train"):
        jax.jit(functools.partial(call, memory))(1)
    assert ids(memory) == [0, 1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: jr.ReplayMemory(m.snapshot()), "lambda: buffer"),
        (lambda m: jr.ReplayMemory(dict), "must return a buffer"),
        (lambda m: filled(store="folder"), "pathlib.Path"),
        (lambda m: filled(seed=-1), "seed"),
        (lambda m: m.sample(jax.random.key(0)), "batch_size"),
        (lambda m: m.sample(4, beta=-1.0), "beta"),
        (lambda m: m.sample(4, gamma=0.5), "transition_buffer"),
        (lambda m: m.sample(4, n_step=2), "transition_buffer"),
        (lambda m: m.train(learn, 0.0, 4, updates=0), "updates"),
        (lambda m: m.update_priorities(np.arange(4), np.ones(4)), "batch.index"),
        (lambda m: m.update_priorities(m.sample(4).index, np.ones((4, 1))), "broadcast"),
        (lambda m: m.with_alpha(-1), "alpha"),
        (lambda m: m.can_sample(), "added"),
        (lambda m: m.pools, "mixture"),
        (copy.deepcopy, "snapshot"),
    ],
)
def test_mistakes_name_their_repair(call, message):
    memory = filled(3)
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        call(memory)
    assert ids(memory) == [0, 1, 2]
