"""Packed rows give back every bit, keep gradients, and waste little."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxreplay as jr
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.storage.packing import plan
from jaxreplay._src.xla import fusion
from tests.support.spellings import enable_x64

NARROW = (
    "bool int8 uint8 int16 uint16 int32 uint32 float16 bfloat16 float8_e4m3fn float32 complex64"
)
WIDE = "int64 uint64 float64 complex128"


def noise(rng, shape, dtype):
    """Random bits, so floats include denormals and NaNs of every payload."""
    dtype = jnp.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    raw = rng.integers(0, 256, (math.prod(shape), dtype.itemsize), np.uint8)
    raw[::3, -1] |= 0x7F  # the top of a float's exponent
    raw[::3, -2:] |= 0x80 * (dtype.itemsize > 1)
    return raw.view(dtype).reshape(shape)


def round_trip(items):
    @jax.jit
    def through(items):
        return jr.item_buffer(jax.tree.map(lambda x: x[0], items), 9).add(items).peek(6).data

    for went, came in zip(*map(jax.tree.leaves, (items, through(items))), strict=True):
        if jnp.issubdtype(went.dtype, jax.dtypes.prng_key):
            went, came = map(jax.random.key_data, (went, came))
        assert (came.dtype, came.shape) == (went.dtype, went.shape)
        assert np.asarray(came).tobytes() == np.asarray(went).tobytes()


@pytest.mark.portable
@pytest.mark.parametrize("shape", [(), (3, 23), (7000,)])
def test_every_dtype_comes_back_bit_for_bit(shape):
    rng = np.random.default_rng(0)
    items = {name: noise(rng, (6, *shape), name) for name in NARROW.split()}
    round_trip(
        items | {"key": jax.random.split(jax.random.key(0), 6), "none": np.zeros((6, 0), bool)}
    )


def test_narrow_floats_keep_their_bits_in_stacks_and_final_observations():
    obs, final = (noise(np.random.default_rng(i), (2, 1, 9), "bfloat16") for i in range(2))
    flags = np.array([[False], [True]])
    steps = jr.Step(obs, flags, flags, flags & False, flags, final)
    example = jax.tree.map(lambda x: x[0, 0], steps)
    buffer = jr.transition_buffer(example, 4, num_envs=1, autoreset="manual", frame_stack=2)
    buffer = buffer.add(steps)
    came = np.asarray(buffer.get(buffer.index_of([1])).data.next_obs)
    assert came.tobytes() == np.stack([obs[1], final[1]], -1).tobytes()


def test_64_bit_types_come_back_bit_for_bit():
    rng = np.random.default_rng(0)
    with enable_x64():
        round_trip({name: noise(rng, (6, 3), name) for name in WIDE.split()})


def test_integers_among_floats_come_back_and_never_look_like_nans():
    rng = np.random.default_rng(0)
    items = {"x": np.ones((6, 33), np.float32), "a": np.full(6, -1, np.int32)}
    items["b"] = noise(rng, (6,), "uint8")
    round_trip(items)
    buffer = jr.item_buffer(jax.tree.map(lambda x: x[0], items), 9).add(items)
    (table,) = (x for x in jax.tree.leaves(buffer) if x.ndim)
    assert table.dtype == np.float32 and np.isfinite(table).all()


def test_the_concatenation_for_tpus_keeps_bits_and_gradients():
    a, b = (noise(np.random.default_rng(i), (6, 5), "float32") for i in range(2))
    assert np.asarray(fusion._by_bits([a, b])).tobytes() == np.concatenate([a, b], 1).tobytes()
    grads = jax.grad(lambda xs: (fusion._by_bits(xs) * jnp.arange(3.0)).sum())(
        [jnp.ones((1, 1)), jnp.ones((1, 2))]
    )
    assert [x.tolist() for x in grads] == [[[0]], [[1, 2]]]


def test_gradients_flow_through_floats_beside_other_leaves():
    def loss(x):
        items = {"x": x, "z": x[:, 0] * 1j, "i": jnp.arange(4), "h": x.astype(jnp.bfloat16)}
        data = jr.item_buffer(jax.tree.map(lambda x: x[0], items), 4).add(items).peek(4).data
        return (data["x"] * data["i"][:, None]).sum() + 10 * data["z"].imag.sum()

    assert jax.jit(jax.grad(loss))(jnp.ones((4, 2))).tolist() == [[10 + i, i] for i in range(4)]


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["float32", "int32", "uint8", "bool", "bfloat16"]),
            st.integers(1, 70) | st.integers(1, 9000),
        ),
        min_size=1,
        max_size=6,
    )
)
@pytest.mark.parametrize("tiled", [True, False])
def test_padding_is_bounded_and_widths_suit_a_tpu(tiled, leaves):
    example = [jax.ShapeDtypeStruct((n,), jnp.dtype(dtype)) for dtype, n in leaves]
    data, blocks = sum(x.size * x.dtype.itemsize for x in example), plan(Spec.of(example), tiled)
    assert data <= sum(x.nbytes for x in blocks) <= data + 0.15 * max(data, 256)
    for piece in (piece for x in blocks for piece in x.pieces if tiled):
        if len(piece) == 2:
            assert piece[0] % 8 == 0 and piece[1] == 128
        elif piece:
            assert piece[0] in (2, 4, *range(8, 57, 8)) or piece[0] % 128 == 0


@pytest.mark.parametrize("platform", ["cuda", "tpu"], indirect=True)
def test_each_platforms_layout_gives_back_what_was_written_and_zeros_elsewhere(platform):
    rng = np.random.default_rng(0)
    shapes = [(67, np.float32), (40, np.uint8), (1000, np.uint8), (3, np.int32), (300, np.float32)]
    items = [rng.integers(1, 99, (3, n)).astype(dtype) for n, dtype in shapes]
    buffer = jr.item_buffer([x[0] for x in items], 3).add(items)
    for got, wanted in zip(buffer.peek(4).data, items, strict=True):
        np.testing.assert_array_equal(got, np.pad(wanted, ((0, 1), (0, 0))))
