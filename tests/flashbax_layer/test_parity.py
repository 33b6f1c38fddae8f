"""flashbax and the layer get the same random calls, through several wraps, and must agree."""

import inspect

import flashbax
import jax
import numpy as np
import pytest

import jaxreplay.flashbax as fbx
from tests.flashbax_layer.twins import (
    BATCH,
    assert_same_draws,
    assert_same_fields,
    drawn,
    initial,
    jitted,
    make,
    numbered,
    steps,
)
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import KEY

slow, portable = pytest.mark.slow, pytest.mark.portable
KINDS = [name.removeprefix("make_") for name in dir(flashbax) if name.startswith("make_")]


def case(kind, args, shapes, marks=()):
    return pytest.param(kind, args, shapes, marks=marks, id=f"{kind}{args}".replace(" ", ""))


def both(kind, args, shapes, marks=()):
    return [case(prefix + kind, args, shapes, marks) for prefix in ("", "prioritised_")]


# A constructor, its arguments, and the leading axes that its adds choose among.
CASES = [
    *both("item_buffer", (13, 7, BATCH, True, True), [(2, 3), (1, 1)], portable),
    *both("item_buffer", (9, 0, BATCH), [()], slow),
    *both("item_buffer", (9, 9, BATCH, True), [(2,), (9,)], slow),
    *both("item_buffer", (9, 4, BATCH, False, True), [(2,), (3,)], slow),
    *both("flat_buffer", (17, 9, BATCH, False, 3), [(3,)]),
    *both("flat_buffer", (9, 0, BATCH), [()], slow),
    *both("flat_buffer", (9, 4, BATCH, True), [(1,), (4,)], slow),
    *both("flat_buffer", (12, 11, BATCH, True, 2), [(2, 1), (2, 6)], slow),
    *both("trajectory_buffer", (2, BATCH, 3, 1, 5, 15), [(2, 1), (2, 4)], slow),
    *both("trajectory_buffer", (2, BATCH, 4, 2, 1, None, 12), [(2, 2), (2, 6)], slow),
    case("trajectory_buffer", (2, BATCH, 4, 3, 7, None, 11), [(2, 1), (2, 5)], portable),
    case("prioritised_trajectory_buffer", (2, BATCH, 4, 3, 7, None, 11), [(2, 1), (2, 5)]),
    *both("trajectory_buffer", (3, BATCH, 2, 3, 10, None, 10), [(3, 1), (3, 4)], slow),
    case("trajectory_buffer", (2, BATCH, 5, 4, 1, None, 5), [(2, 1), (2, 3)], slow),
]


def windows_on_our_grid(history, time, length, period):
    """Windows start at every `period`-th step ever added, in a ring that is a multiple long."""
    total, ring = history.shape[1], -(-max(time, length + period - 1) // period) * period
    starts = [at for at in range(0, total - length + 1, period) if at >= total - ring]
    return {tuple(lane[at : at + length]) for lane in history.tolist() for at in starts}


@pytest.mark.parametrize(("kind", "args", "shapes"), CASES)
@pytest.mark.first_is_quick
def test_buffers(kind, args, shapes):
    bundles, rng = jitted(kind, *args), np.random.default_rng(0)
    states, added, compared = [initial(bundle) for bundle in bundles], [], 0
    envs, time = states[0].experience["id"].shape
    assert_same_fields(*states)
    while (total := sum(x.size for x in added)) < 3 * envs * time:
        new = numbered(shapes[rng.integers(len(shapes))], total + 1)
        added.append(new["id"])
        states = [bundle.add(state, new) for bundle, state in zip(bundles, states, strict=True)]
        assert_same_fields(*states)
        ready = [bool(b.can_sample(state)) for b, state in zip(bundles, states, strict=True)]
        assert ready[0] == ready[1]
        if not ready[0]:
            continue

        theirs, ours = map(drawn, bundles, states)
        compared += 1
        if kind == "trajectory_buffer" and total + new["id"].size > envs * time and args[3] > 1:
            # flashbax counts its grid from the oldest step, so it moves once the ring has wrapped.
            assert ours.keys() == windows_on_our_grid(np.concatenate(added, 1), time, *args[2:4])
        else:
            assert_same_draws(theirs, ours)
        counts, *named = map(np.array, zip(*ours.values(), strict=True))
        chances = named[1] if named else np.full(len(counts), 1 / len(counts))
        assert_frequencies(np.repeat(np.arange(len(counts)), counts), chances)
        if named:
            # flashbax rounds the default priority down, so the largest mass is kept whole.
            indices = rng.choice(named[0], 4)
            masses = rng.uniform(0.5, 1, 2 * envs * time) * rng.integers(1, 3)
            masses[indices[0]] = np.ceil(masses.max())
            priorities = (masses[indices] ** (1 / 0.6) * (1 + 1e-6)).astype(np.float32)
            states = [
                bundle.set_priorities(state, indices, priorities)
                for bundle, state in zip(bundles, states, strict=True)
            ]
            assert_same_draws(*map(drawn, bundles, states))
    assert compared > 2


@pytest.mark.parametrize(
    "args",
    [
        pytest.param((7, 2, 3, 2), marks=portable),
        pytest.param((6, 1, 6, 6), marks=slow),
        pytest.param((100, 3, 2, 5, 26), marks=slow),
    ],
    ids=str,
)
def test_queue(args):
    queues, rng = jitted("trajectory_queue", *args), np.random.default_rng(0)
    states, total = [initial(queue) for queue in queues], 0
    while total < 30 * args[1]:
        assert_same_fields(*states)
        theirs, ours = (
            [bool(queue.can_add(state)), bool(queue.can_sample(state))]
            for queue, state in zip(queues, states, strict=True)
        )
        assert ours == theirs
        if rng.choice(np.flatnonzero(ours)) == 0:
            new = numbered(args[1:3], total + 1)
            total += new["id"].size
            states = [queue.add(state, new) for queue, state in zip(queues, states, strict=True)]
        else:
            states, samples = zip(*(q.sample(s) for q, s in zip(queues, states, strict=True)))  # noqa: B905
            assert_close(samples[1].experience, samples[0].experience)


@pytest.mark.parametrize(
    ("kind", "args", "proportions"),
    [
        ("item_buffer", (8, 3, BATCH, True), [0.3, 0.3, 0.4]),
        pytest.param("flat_buffer", (8, 3, BATCH, True), [1, 0, 2], marks=slow),
        pytest.param("prioritised_item_buffer", (8, 3, BATCH, True), [0, 5, 0], marks=slow),
    ],
)
def test_mixer(kind, args, proportions):
    def run(library):
        """After each add: `can_sample`, and then the ids that each block of a sample can hold."""
        bundle, rng, seen = make(library, kind, *args), np.random.default_rng(0), []
        mixer = library.make_mixer([bundle] * 3, BATCH, proportions)
        mixer = mixer.replace(sample=jax.jit(jax.vmap(mixer.sample, (None, 0))))
        add, states = jax.jit(bundle.add), [initial(bundle)] * 3
        for i, pool in enumerate(rng.permutation(15) % 3):
            states[pool] = add(states[pool], steps(100 * pool + 2 * i + np.arange(2)))
            seen.append(bool(mixer.can_sample(states)))
            if seen[-1]:
                sample = mixer.sample(states, jax.random.split(KEY, 256))
                ids = np.asarray(jax.tree.leaves(sample.experience)[0])
                seen.append([np.unique(ids // 100, axis=0).tolist(), np.unique(ids).tolist()])
                seen.append(np.unique(np.round(getattr(sample, "probabilities", 0), 5)).tolist())
        return seen

    ours = run(fbx)
    assert ours == run(flashbax)
    assert False in ours and True in ours


@pytest.mark.parametrize("kind", KINDS)
def test_arguments_and_defaults(kind):
    theirs, ours = (
        inspect.signature(getattr(library, f"make_{kind}")).parameters.values()
        for library in (flashbax, fbx)
    )
    assert [(x.name, x.default, x.kind) for x in ours] == [
        (x.name, x.default, x.kind) for x in theirs
    ]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.endswith("buffer")])
def test_the_same_sizes_are_refused(kind):
    def accepted(library, args):
        try:
            make(library, kind, *args)
        except ValueError:
            return False
        return True

    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(200):
        a, b, c, d, e = rng.integers(1, 12, 5).tolist()
        if "trajectory" in kind:
            args = (a % 3 + 1, BATCH, b, 1, c, *rng.choice([(d, None), (None, d), (d, e)]))
        else:
            args = (a, b, c, False, d % 3 + 1 if "flat" in kind else True)
        outcomes.add(accepted(fbx, args))
        assert accepted(fbx, args) == accepted(flashbax, args), args
    assert outcomes == {False, True}
