"""A `vmap` over seeds copies no table, whichever of a step's inputs it batches."""

import itertools

import jax
import numpy as np
import pytest
from jax import lax

import jaxreplay.flashbax as fbx
from tests.support.hlo import CAPACITY, compiled, large_copies
from tests.support.kinds import ALL, ENVS, SAMPLERS
from tests.xla.test_copies import learn

# Cursors that go in unbatched come out batched, so they cannot be reused.
pytestmark = [pytest.mark.portable, pytest.mark.filterwarnings(r"ignore:Some donated.*int32\[\]")]
SEEDS, STEPS = 2, 3
# A buffer that is passed in has batched cursors. One made inside has them only if its masks are.
FORMS = [
    *itertools.product(["made inside"], ["own data"], ["no mask", "shared masks", "own masks"]),
    ("made inside", "shared data", "own masks"),
    ("made inside", "shared data", "no mask"),
    ("passed in", "own data", "own masks"),
    ("passed in", "shared data", "no mask"),
    ("shared cursors", "shared data", "shared masks"),
]
USUAL = FORMS[0]


def assert_sweep_copies_nothing(make, step, inputs, form):
    """`step(state, data, mask, key)` in a `scan`. `inputs(shape)` makes data with leading axes."""
    origin, data, masks = form
    own_data, own_masks = data == "own data", masks == "own masks"

    def run(state, data, masks, key):
        xs = data, masks, jax.random.split(key, STEPS)
        return lax.scan(lambda s, xs: step(s, *xs), make() if state is None else state, xs)

    def axis(leaf):
        return 0 if origin == "passed in" or leaf.size >= CAPACITY // 64 else None

    def stacked(leaf):
        shape = leaf.shape if axis(leaf) is None else (SEEDS, *leaf.shape)
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    one = None if origin == "made inside" else jax.eval_shape(make)
    in_axes = jax.tree.map(axis, one), 0 if own_data else None, 0 if own_masks else None, 0
    program = compiled(
        jax.vmap(run, in_axes),
        jax.tree.map(stacked, one),
        inputs((SEEDS,) * own_data + (STEPS,)),
        None if masks == "no mask" else np.ones((SEEDS,) * own_masks + (STEPS, ENVS), bool),
        jax.random.split(jax.random.key(0), SEEDS),
        donate_argnums=0,
    )
    # Making a buffer may copy its zeros once.
    assert not large_copies(program, CAPACITY // 64, only_in_loops=origin == "made inside")


def cases(names, quick):
    """Every storage in the usual form, and each other form on one of the `quick` storages."""
    chosen = {*((x, USUAL) for x in names), *zip(itertools.cycle(quick), FORMS[1:], strict=False)}
    return [
        pytest.param(
            name,
            form,
            id="-".join([name, *form]).replace(" ", "_"),
            marks=[] if (name, form) in chosen else [pytest.mark.slow],
        )
        for name in names
        for form in (FORMS if name in quick else [USUAL])
    ]


NATIVE = {
    "items": "uniform",
    "transitions": "uniform",
    "sequences": "uniform",
    "episodes": "proportional",
    "reservoir": "uniform",
    "lowest": "proportional",
}


@pytest.mark.parametrize(("name", "form"), cases(NATIVE, ["items", "transitions", "sequences"]))
@pytest.mark.first_is_quick
def test_buffers(name, form):
    kind = ALL[name]
    assert_sweep_copies_nothing(
        lambda: kind.make(SAMPLERS[NATIVE[name]], CAPACITY),
        lambda buffer, steps, mask, key: learn(kind, buffer.add(steps, mask=mask), key),
        lambda shape: kind.inputs(np.random.default_rng(0), (*shape, ENVS)),
        form,
    )


ROW = np.zeros(8, np.float32)
WINDOWS = ENVS, 32, 2, 1, 32
BUNDLES = {
    "trajectories": lambda: fbx.make_trajectory_buffer(*WINDOWS, None, CAPACITY // ENVS),
    "prioritised": lambda: fbx.make_prioritised_trajectory_buffer(*WINDOWS, None, CAPACITY // ENVS),
    "pairs": lambda: fbx.make_flat_buffer(CAPACITY, 32, 32, True, ENVS),
    "items": lambda: fbx.make_item_buffer(CAPACITY, 32, 32, True, True),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, USUAL) for name in BUNDLES),
        ("trajectories", ("made inside", "shared data", "no mask")),
        ("trajectories", ("passed in", "own data", "no mask")),
        ("trajectories", ("passed in", "shared data", "no mask")),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(x).replace(" ", "_"),
)
@pytest.mark.first_is_quick
def test_the_flashbax_layer(name, form):
    bundle = BUNDLES[name]()

    def step(state, rows, _, key):
        state = bundle.add(state, rows)
        return state, sum(x.sum() for x in jax.tree.leaves(bundle.sample(state, key)))

    assert_sweep_copies_nothing(
        lambda: bundle.init(ROW), step, lambda shape: np.zeros((*shape, ENVS, 1, 8)), form
    )


def test_the_gates_stay_unbatched():
    bundle = BUNDLES["trajectories"]()

    def gates(rows):
        state = bundle.add(bundle.init(ROW), rows)
        return bundle.can_sample(state), state.buffer.added

    # `out_axes=None` is an error for a result that is batched.
    shapes = jax.eval_shape(jax.vmap(gates, out_axes=None), np.zeros((SEEDS, ENVS, 1, 8)))
    assert [x.shape for x in shapes] == [(), ()]
