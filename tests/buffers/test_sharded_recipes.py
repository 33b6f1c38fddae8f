"""Each recipe of the manual gives on two shards what it gives on one device, or is refused.

Both buffers have the same environments, and so the same slots.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxreplay as jr
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import KEY, keys, many, row
from tests.support.kinds import ALL, ENVS
from tests.support.meshes import make_mesh
from tests.support.operations import reward_fn, terminal_fn
from tests.support.pages import ROOT, python_blocks
from tests.test_recipes import recipes

pytestmark = pytest.mark.slow

IDS = 1 + np.arange(12)[:, None] + [0, 100]
ONES, LAST = np.ones(IDS.shape, np.float32), IDS % 7 == 0
STEPS = jr.Step(IDS, -IDS, ONES * IDS, LAST, IDS % 11 == 0, IDS + 1, {"policy": ONES})
WINDOWS = {"id": IDS, "is_last": LAST, "latent": ONES, "priority": ONES, "visits": 0 * IDS}


@pytest.fixture
def mesh(request):
    """Its axis is Explicit, under which JAX refuses the most, unless a test asks for Auto."""
    kind = getattr(request, "param", AxisType.Explicit)
    if not hasattr(jax, "set_mesh"):
        pytest.skip("JAX had no set_mesh.")
    with jax.set_mesh(mesh := make_mesh((2,), kind=kind)):
        yield mesh


def twins(mesh, constructor, steps, **options):
    """A buffer on one device and one on the mesh, which hold the same `[time, 2]` steps."""
    example, options = row(steps, (0, 0)), options | {"num_envs": ENVS}
    both = (
        constructor(example, 32, **options),
        jr.sharded(constructor, example, 32, mesh=mesh, **options),
    )
    return [buffer.add(steps) for buffer in both]


def transitions(mesh, n_step=5, **options):
    return twins(mesh, jr.transition_buffer, STEPS, autoreset="manual", n_step=n_step, **options)


def dreamer(mesh):
    return twins(mesh, recipes.dreamer_buffer, WINDOWS, length=3, recent=2)


def whole(buffer):
    index = buffer.index_of(np.arange(32))
    return buffer.get(index).data, buffer.priorities(index)


def assert_agree(buffers, recipe):
    """`recipe(buffer, batch)` gives the same on both, for a batch that the shards draw."""

    @jax.jit
    def on_shards(buffer):
        batch = buffer.sample(KEY, 8)
        return batch, recipe(buffer, batch)

    batch, result = jax.device_get(on_shards(buffers[1]))
    assert batch.valid.all()
    assert_close(result, jax.jit(recipe)(buffers[0], batch))


@pytest.mark.parametrize("mesh", [AxisType.Explicit, AxisType.Auto], indirect=True, ids=str)
def test_muzero(mesh):
    def muzero(buffer, batch):
        buffer = recipes.reanalysed(buffer, batch.index, lambda obs: -1.0 * obs, unroll=2)
        return whole(buffer), recipes.unrolled(buffer, batch.index, lambda obs: 2.0 * obs, 2, 3)

    assert_agree(transitions(mesh), muzero)


def test_dreamer_and_curious_replay(mesh):
    def learn(buffer, batch):
        losses = batch.data["id"] / 3
        buffer = recipes.written_back(buffer, batch, losses)
        updates = recipes.with_step_priorities, recipes.curious
        fresh, taken = recipes.fresh_first(buffer, 0, KEY, 8, ENVS, 3)
        return [whole(update(buffer, batch.index, losses)) for update in updates], fresh.data, taken

    assert_agree(dreamer(mesh), learn)


def test_q_chunking_mr_q_lap_drq_and_normalized_observations(mesh):
    one, two = transitions(mesh, sampler=recipes.LAP)
    steps = one.around(jax.device_get(two.sample(KEY, 8).index), 5)
    chunks, mask = recipes.action_chunks(two, KEY, 8)
    slices, batch = recipes.slices_and_returns(two, KEY, 8)
    assert_close(
        (chunks.action, mask, slices.data), (steps.data.action, steps.in_episode, steps.data)
    )
    assert_close(batch.data.reward, np.asarray(steps.data.reward)[:, :3] @ 0.99 ** np.arange(3))
    assert_agree((one, two), lambda x, b: whole(recipes.lap_update(x, b.index, b.data.obs / 50)))

    held = jax.device_get(one.top(int(one.size)).data)
    t = recipes.normalized(held, *jax.jit(recipes.moments)(two, KEY))
    np.testing.assert_allclose(t.obs, (held.obs - held.obs.mean()) / held.obs.std(), atol=0.02)
    frames = STEPS.replace(obs=IDS[..., None] + [0, 1, 2], final_obs=None)
    stacked = twins(mesh, jr.transition_buffer, frames, autoreset="same_step", frame_stack=3)
    assert_agree(stacked, lambda x, batch: recipes.as_channels(x.get(batch.index).data.obs))


def test_td_mpc2_and_r2d2(mesh):
    slices = twins(
        mesh, recipes.slice_buffer, {"obs": IDS, "action": -IDS, "reward": IDS, "last": LAST}
    )
    assert_agree(slices, lambda buffer, batch: recipes.time_major(buffer.get(batch.index)))

    def r2d2(buffer, batch):
        def summing(state, steps):
            sums = state[:, None] + steps["id"].cumsum(1)
            return sums[:, -1], -sums[:, :-1]

        _, priorities = recipes.r2d2_errors(batch, summing, burn_in=2)
        return whole(buffer.update_priorities(batch.index, priorities))

    steps = {"id": IDS, "state": ONES, "terminated": LAST, "truncated": IDS % 11 == 0}
    assert_agree(
        twins(mesh, recipes.r2d2_buffer, steps, autoreset="next_step", length=6, period=2), r2d2
    )


def test_retrace_and_counting_replays(mesh):
    steps = STEPS.replace(action=IDS % 2, extras={"chance": 0.2 + IDS % 4 / 5, "replays": 0 * IDS})

    def learn(buffer, batch):
        q, policy = lambda obs: obs[..., None] * np.float32([1, -1]), lambda obs: q(0 * obs) + 0.5
        targets = recipes.retrace_targets(buffer, batch.index, q, policy, 0.9)
        return targets, whole(recipes.counted(buffer, batch.index))

    assert_agree(twins(mesh, jr.transition_buffer, steps, autoreset="manual", n_step=3), learn)


def test_alphazero(mesh):
    turns = STEPS.replace(reward=ONES * LAST, discount=-ONES)
    one, two = twins(mesh, recipes.game_buffer, turns, longest_game=7)
    assert_close(*jax.device_get((whole(one), whole(two))))
    assert_agree((one, two), lambda buffer, batch: buffer.get(batch.index).data)


def test_many_tasks(mesh):
    buffers = recipes.task_buffers(lambda: jr.sharded(jr.item_buffer, 0, 4, mesh=mesh), 3)
    buffers = jax.jit(jax.vmap(jr.add))(buffers, np.arange(12).reshape(3, 4))
    drawn = np.array(jax.jit(recipes.from_every_task, static_argnums=2)(buffers, KEY, 512).data)
    assert (drawn // 4 == np.arange(3)[:, None]).all()
    assert_frequencies(drawn % 4, [0.25] * 4)


def test_priorities_in_log_space(mesh):
    buffers = twins(mesh, jr.sequence_buffer, IDS[:1], length=1, sampler=recipes.IN_LOG_SPACE)
    buffers = [x.add(IDS[1:], priority=IDS[1:] / 10 + 5000) for x in buffers]
    assert_agree(buffers, lambda buffer, _: whole(recipes.rescaled(buffer)))


def test_hindsight_and_geometric_goals(mesh):
    kind, page = ALL["goals"], {"jax": jax, "jnp": jnp}
    exec(python_blocks(ROOT / "docs" / "reach_goals.md")[-1].partition("\n\n")[0], page)
    steps, options = kind.inputs(np.random.default_rng(0), IDS.shape), kind.recipe()[3]

    def goals(buffer, batch):
        offsets = page["geometric_offsets"](KEY, buffer.steps_left(batch.index))
        relabelled = jr.hindsight(buffer, batch, KEY, reward_fn, terminal_fn=terminal_fn)
        return buffer.ahead(batch.index, offsets).data, relabelled.data

    assert_agree(twins(mesh, jr.transition_buffer, steps, **options), goals)


@pytest.mark.parametrize(
    ("sampler", "tuned"),
    [
        (recipes.WITH_UNIFORM_SHARE, lambda buffer: buffer),
        (recipes.combined(4), lambda buffer: buffer),
        (jr.Recent(16), lambda x: recipes.emphasizing_recent(x, 3, 10, ENVS, least=3)),
        (recipes.FRESH_ENOUGH, lambda buffer: buffer.with_sampler(params=5)),
    ],
    ids=["uniform_share", "combined", "emphasizing_recent", "retiring"],
)
def test_samplers_draw_by_the_same_law(sampler, tuned):
    one, two = twins(make_mesh((2,)), jr.sequence_buffer, IDS[:1], length=1, sampler=sampler)
    one, two = (tuned(x.add(IDS[1:], priority=IDS[1:] % 100)) for x in (one, two))
    law = one.get(one.index_of(np.arange(32))).probability
    assert_frequencies(many(two, 4, 2000).index.slot[np.arange(2000), np.arange(2000) % 4], law)


def test_a_cap_on_uses(mesh):
    buffers = twins(mesh, jr.sequence_buffer, IDS[:3], length=1, sampler=recipes.THREE_USES)

    @jax.jit
    def use(buffer, key):
        batch = recipes.distinct(buffer, key, 5)
        return buffer.update_priorities(batch.index, batch.weight), batch.data

    for key in keys(5):
        buffers, drawn = zip(*(use(buffer, key) for buffer in buffers), strict=True)
        assert_close(*drawn)
    assert not np.any(drawn[1])


def test_prioritized_level_replay(mesh):
    levels = {"seed": np.arange(4), "score": [0.2, -0.3, 0.1, 0.05], "played_at": np.arange(4)}
    one = recipes.level_buffer(4).add(levels)
    two = jr.sharded(lambda _, n: recipes.level_buffer(n), None, 4, mesh=mesh).add(levels)
    replay = jax.jit(functools.partial(recipes.next_level, temperature=1, staleness_share=0.3))
    for episode, key in enumerate(keys(8), 5):
        (one, wanted), (two, level) = (replay(x, key, episode) for x in (one, two))
        assert_close((level.data, two.contents()), (wanted.data, one.contents()))


def test_rlpd_is_refused():
    shards = jr.sharded(jr.item_buffer, 0, 8, mesh=make_mesh((2,)))
    with pytest.raises(TypeError, match="cannot be sharded"):
        recipes.halves(shards, shards)
