"""What a printed buffer shows."""

import re

import jax
import numpy as np
import pytest
import treescope

import jaxreplay as jr
from jaxreplay._src import state
from tests.support.kinds import FOUR_USES
from tests.support.meshes import make_mesh

STEP = jr.Step({"pixels": np.zeros((10, 10), np.uint8), "pos": 0.0}, 0, 0.0, False, False)


def blended(alpha=0.5):
    sampler = jr.Blend([(0.3, jr.Proportional(alpha)), (0.7, jr.Recent(3))])
    return jr.item_buffer(0, 123, sampler=sampler)


def mixture():
    pools = {"a": jr.item_buffer(0, 4, sampler=FOUR_USES).add(1), "b\n": blended()}
    return jr.mixture(pools, {"a": 0.25, "b\n": 0.75})


@pytest.mark.portable
def test_a_buffer_shows_its_fill_settings_and_leaves():
    options = {"num_envs": 2, "autoreset": "next_step", "gamma": 0.99, "frame_stack": {"pixels": 4}}
    buffer = jr.transition_buffer(STEP, 1000, **options)
    buffer = buffer.add(jax.tree.map(lambda x: np.broadcast_to(x, (10, 2, *np.shape(x))), STEP))
    total = sum(x.nbytes for x in jax.tree.leaves(buffer))
    assert repr(buffer).splitlines() == [
        "Buffer of transitions",
        "  fill      20 of 1,000 steps (2%), size=18",
        "  settings  capacity=1000, num_envs=2, autoreset='next_step', n_step=1,",
        "            frame_stack={'pixels': 4}, padding='zero', keep_final_obs=False, gamma=0.99",
        "  sampler   Uniform(replace=True)",
        "  leaves    obs.pixels  uint8[10, 10]  100.0 kB",
        "            obs.pos     float32[]        4.0 kB",
        "            action      int32[]          4.0 kB",
        "            reward      float32[]        4.0 kB",
        "            terminated  bool[]",
        "            truncated   bool[]",
        f"  {total:,} bytes on {jax.devices()[0]}",
    ]
    jax.tree.map(lambda x: x.delete(), buffer)
    assert "donated" in repr(buffer) and "gamma=?" in repr(buffer)


@pytest.mark.portable
@pytest.mark.parametrize("show", [repr, treescope.render_to_text])
def test_a_mixture_shows_the_present_values_of_each_pool_and_nothing_private(show):
    shown = show(mixture().with_sampler(count=9, params=2.0))
    for part in (
        "Pool 'a' of items, share=0.25\n",
        "1 of 4 items (25%), size=1",
        "Custom(params=2)",
        r"Pool 'b\n' of items, share=0.75",
        "(0.3, Proportional(alpha=0.5, ",
        "(0.7, Recent(count=9))",
    ):
        assert part in shown
    assert not re.search(r"\b_|router|core|selector|lambda", shown, re.IGNORECASE)


def test_a_name_stays_text_in_treescope():
    html = treescope.render_to_html(jr.item_buffer({"<b>x": 0}, 4), compressed=False)
    assert "<b>x" not in html and "lt;b" in html


@pytest.mark.portable
def test_what_is_traced_or_abstract_shows_as_unknown():
    buffer, shown = blended(), []
    jax.eval_shape(lambda traced: shown.extend([repr(buffer), repr(traced)]), buffer)
    assert shown.pop(0) == repr(buffer)
    shown += [repr(jax.eval_shape(blended))]
    shown += [repr(jax.tree.map(f, buffer)) for f in (lambda _: None, np.shape, str)]
    assert all("capacity=123" in x and "alpha=?" in x and "fill" not in x for x in shown)


@pytest.mark.portable
def test_stacks_and_shards():
    stack = repr(jax.vmap(blended)(np.float32([0.1, 0.2])))
    assert "alpha=[0.1, 0.2]" in stack and "[0, 0] of 123" in stack and "984 B" in stack
    buffer = jr.sharded(jr.item_buffer, 0, 8, mesh=make_mesh((2,)), sampler=jr.Recent(3))
    shown = repr(buffer.add(np.arange(6)))
    assert all(x in shown for x in ("2 shards", "6 of 8 items", "count=3)", "on 2 devices"))


def test_the_table_is_never_read():
    buffer = mixture()
    shapes = jax.eval_shape(state.tables, buffer)
    assert (
        repr(state.with_tables(buffer, shapes)).splitlines()[:-1] == repr(buffer).splitlines()[:-1]
    )
