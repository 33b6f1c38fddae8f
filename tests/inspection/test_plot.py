"""The numbers in `plot`'s figure are those of the naive model."""

import io
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src import inspection
from tests.support import model
from tests.support.driver import Run
from tests.support.kinds import SAMPLERS, STORAGES, these


@pytest.fixture(autouse=True)
def closing_figures():
    yield
    plt.close("all")


def blocks(source, **options):
    """For each pool, its axes by name."""
    figure = jr.plot(source, **options)
    return [{ax.get_label(): ax for ax in block.axes} for block in figure.subfigs]


def numbers(source, **options):
    def of(ax):
        lines = [x.get_xydata().tolist() for x in ax.lines]
        steps = [x.get_data() for x in ax.patches if hasattr(x, "get_data")]
        return ax.get_title(), lines, [(x.values.tolist(), x.edges.tolist()) for x in steps]

    return [{name: of(ax) for name, ax in axes.items()} for axes in blocks(source, **options)]


def assert_bins(ax, values, chances):
    """Each example is counted in the bin that it lies in, or in the first if it is 0."""
    for patch, weights in zip(ax.patches, (np.ones(len(values)), chances), strict=True):
        shown, edges, _ = patch.get_data()
        wanted = np.zeros(len(shown))
        for value, weight in zip(values, weights, strict=True):
            assert value == 0 or edges[0] < value < edges[-1]
            wanted[sum(value >= edge for edge in edges[1:])] += weight / sum(weights)
        np.testing.assert_allclose(shown, wanted, atol=1e-5)


def whole_episodes(storage):
    """The age, length and return of each episode that has ended, and is held from its start."""
    for env in range(storage.envs):
        if isinstance(storage, model.Sequences):
            log, oldest = storage.log[env], len(storage.log[env]) - len(storage.held(env))
            for at, row in enumerate(log):
                if row["last"] and at - row["place"] >= oldest:
                    yield len(log) - 1 - at, row["place"] + 1, None
            continue
        written = storage.written[env]
        for episode in storage.episodes[env][:-1]:
            rewards = [row["step"].reward for row in episode if row["step"]]
            if rewards and episode[0]["at"] >= written - storage.rows:
                total = np.sum([np.hstack(jax.tree.leaves(x)).mean() for x in rewards])
                yield written - 1 - episode[-1]["at"], len(rewards), total


@these(
    ("transitions", "proportional"),
    ("mixture", "proportional"),
    ("sequences", "uniform"),
    ("items", "rank"),
    ("sequences", "custom_blend"),
    ("sharded_transitions", "blend"),
    ("goals", "recent"),
    ("reservoir", "proportional"),
)
@pytest.mark.first_is_quick
def test_the_numbers_are_the_models(kind, sampler):
    run = Run(kind, sampler, seed=3)
    for operation in ["add", "add", "update"] * 3:
        getattr(run, operation)()
        run.check()  # This holds `run.probability` to the model's.
    for axes, own in zip(blocks(run.buffer), run.models.values(), strict=True):
        ids = list(own.examples)
        ages, chances = [own.examples[x].age for x in ids], [run.probability[x] for x in ids]
        assert_bins(axes["ages"], ages, chances)
        assert f"mean age {np.average(ages, weights=chances):.3g} drawn" in axes["ages"].get_title()
        assert ("priorities" in axes) == own.prioritized
        if own.prioritized:
            assert_bins(axes["priorities"], [own.priority[x] for x in ids], chances)
            largest = sorted(chances, reverse=True)
            few = next(n for n in range(99) if sum(largest[:n]) > 0.4999 * sum(chances))
            assert f"go to {few} of {len(ids)}" in axes["priorities"].get_title()
        if len(kind.pools) > 1:
            assert f": {100 * sum(chances):.3g}% of each batch" in axes["fill"].get_title()
        if isinstance(own.storages[0], model.Items):
            assert axes["fill"].patches[0].get_width() == len(ids) / kind.storage.capacity
            assert "lengths" not in axes
            continue
        episodes = [x for storage in own.storages for x in whole_episodes(storage)]
        for name, column in ("lengths", 1), ("returns", 2):
            assert (name in axes) == (episodes[0][column] is not None)
            if name in axes:
                wanted = [(x[0], x[column]) for x in episodes]
                np.testing.assert_allclose(axes[name].lines[0].get_xydata(), wanted, atol=1e-5)


def games(sampler=SAMPLERS["proportional"]):
    """Episodes of 1 to 5 steps, and a running one. Two agents get 1 and 3 a step."""
    step = {"obs": np.zeros(300, np.uint8), "rewards": np.zeros(2), "done": False}
    buffer = jr.sequence_buffer(step, 32, num_envs=1, length=2, episode_end="done", sampler=sampler)
    steps = jax.tree.map(lambda x: np.broadcast_to(x, (17, 1, *np.shape(x))), step)
    done = np.isin(np.arange(17), [0, 2, 5, 9, 14])[:, None]
    steps |= {"rewards": steps["rewards"] + [1, 3], "done": done}
    return buffer.add(steps, priority=np.arange(17.0)[:, None])


@pytest.mark.portable
def test_a_checkpoint_gives_the_same_picture_without_its_observations(tmp_path):
    jr.save(tmp_path, buffer := games())
    (wanted,) = numbers(buffer)
    assert wanted["returns"][1] == [[[16, 2], [14, 4], [11, 6], [7, 8], [2, 10]]]
    assert wanted["fill"][0] == "17 of 32 steps held, which make 16 sequences"
    # The leaves are done, obs and rewards.
    (chunk,) = (x for x in tmp_path.glob("*/rows-1/**/*") if x.is_file() and x.suffix != ".json")
    chunk.write_bytes(bytes(chunk.stat().st_size))
    assert numbers(tmp_path) == [wanted]


@pytest.mark.parametrize("store", ["host", "device"])
@pytest.mark.first_is_quick
def test_a_memory_gives_the_same_picture(store):
    assert numbers(jr.ReplayMemory(games, store=store)) == numbers(games())


@pytest.mark.slow
def test_a_checkpoint_of_a_custom_sampler(tmp_path):
    jr.save(tmp_path, buffer := games(SAMPLERS["custom_blend"]))
    assert numbers(str(tmp_path)) == numbers(buffer)


def test_the_mean_shows_a_real_trend_and_no_false_one():
    """Lengths are 2 or 30 throughout, and each episode's return is the time at which it ends."""
    envs, time, rng = 200, 100, np.random.default_rng(0)
    ends = np.cumsum(rng.choice([2, 30], (time, envs)), 0) - rng.integers(0, 300, envs)
    done = (np.arange(time)[:, None, None] == ends).any(1)
    steps = {"done": done, "reward": np.float32(done * np.arange(time)[:, None])}
    example = jax.tree.map(lambda x: x[0, 0], steps)
    buffer = jr.sequence_buffer(example, envs * 70, num_envs=envs, length=2, episode_end="done")
    (axes,) = blocks(buffer.add(steps))
    ages, returns = axes["returns"].lines[1].get_data()
    np.testing.assert_allclose(returns, time - 1 - np.array(ages))
    lengths, means = (line.get_ydata() for line in axes["lengths"].lines)
    assert set(lengths) == {2, 30}  # An episode that has lost its start is left out.
    assert np.mean(means[-5:]) == pytest.approx(16, abs=4)


def test_too_few_episodes_for_a_line_get_no_mean():
    steps = {"done": np.ones((12, 1), bool), "reward": np.ones((12, 1), np.float32)}
    example = jax.tree.map(lambda x: x[0, 0], steps)
    buffer = jr.sequence_buffer(example, 16, num_envs=1, length=1, episode_end="done")
    (axes,) = blocks(buffer.add(steps))
    assert len(axes["returns"].lines) == 1 and axes["returns"].get_legend() is None


def test_an_empty_buffer_says_so_in_every_panel():
    (axes,) = blocks(STORAGES["transitions"].make(SAMPLERS["proportional"]))
    assert axes.pop("fill").get_title().startswith("0 of 18 steps")
    assert len(axes) == 4
    assert all(
        x.texts and x.get_title() and x.get_xlabel() and x.get_ylabel() for x in axes.values()
    )


def test_names_stay_text_and_a_pool_can_be_chosen():
    pool, names = STORAGES["items"].make(SAMPLERS["proportional"]), [r"$\nosuch{$", "_b"]
    buffer = jr.mixture(dict.fromkeys(names, pool), dict.fromkeys(names, 1))
    (axes,) = blocks(buffer, pool=names[0])
    assert axes["fill"].get_title().startswith(f"Pool {names[0]!r}")
    plt.savefig(io.BytesIO(), format="svg")
    with pytest.raises(ValueError, match="pool must be one of"):
        jr.plot(buffer, pool="c")


def test_refusals_open_no_figure(monkeypatch):
    buffer = jr.item_buffer(0, 4)
    with pytest.raises(ValueError, match=r"x\[0\]"):
        jr.plot(jax.tree.map(lambda x: np.stack([x, x]), buffer))
    with pytest.raises((TypeError, ValueError), match="jit"):
        jax.jit(jr.plot)(buffer)
    with pytest.raises(TypeError, match="source"):
        jr.plot({})
    assert not plt.get_fignums()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "jaxreplay._src.inspection.panels", raising=False)
    monkeypatch.delattr(inspection, "panels", raising=False)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        jr.plot(buffer)
