"""`load` without `like`."""

import json
import shutil
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.checkpoints import folders
from tests.saving.checkpoint_cases import CASES, FIXTURES, SAVED, abstract, future, with_history
from tests.support import rollouts
from tests.support.checks import assert_close
from tests.support.draws import KEY, row


@pytest.mark.parametrize("name", [x for x in SAVED if "custom" in x])
def test_a_fixture_with_a_custom_sampler_asks_for_like(name):
    with pytest.raises(ValueError, match=r"like.*Custom"):
        jr.load(FIXTURES / name)


@pytest.mark.parametrize("name", [x for x in SAVED if "custom" not in x])
def test_every_fixture_is_rebuilt_as_it_was_made(name):
    path = FIXTURES / name
    rebuilt, loaded = jr.load(path), jr.load(path, abstract(path.name))
    if path.name != "sharded":  # whose mesh may have other types of axes
        assert jax.tree.structure(rebuilt) == jax.tree.structure(loaded)
    assert_close(jax.tree.leaves(rebuilt), jax.tree.leaves(loaded))


class Pair(NamedTuple):
    z: object
    a: object


def test_containers_come_back_and_transfer_restores_the_users_types(tmp_path):
    plain = {"list": [1, None, (2.0,)], "numbers": {10: 3, 9: 4}, "a.b": 5, "a": {"b": 6}, "e": {}}
    item = plain | {"own": Pair(z=7, a=Pair(8.0, None))}
    jr.save(tmp_path, jr.item_buffer(item, 2).add(item))
    loaded = jr.load(tmp_path)
    assert row(loaded.peek(1).data, 0) == plain | {"own": {"z": 7, "a": {"z": 8.0, "a": None}}}
    assert row(jr.transfer(loaded, jr.item_buffer(item, 3)).peek(1).data, 0) == item


def test_stacks_and_pools_stay_with_their_leaves(tmp_path):
    steps = rollouts.steps([1, 2])
    steps = steps.replace(obs=Pair(z=steps.obs, a=steps.obs + 10))
    live = rollouts.holding(steps, frame_stack={"z": 2})
    item = row(live.sample(KEY, 1).data, 0)
    pools = {"live": live, "kept": jr.item_buffer(item, 2).add(item)}
    jr.save(tmp_path, jr.mixture(pools, {"live": 1, "kept": 1}))
    batch = jr.load(tmp_path).sample(KEY, 2)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(batch.data.next_obs)) == {
        "z": [[1, 2], [1, 2]],
        "a": [12, 12],
    }


@pytest.mark.slow
def test_a_sharded_file_opens_and_works_on_too_few_devices(tmp_path, monkeypatch):
    (kind, sampler, _), saved = CASES["sharded"], with_history("sharded")
    jr.save(tmp_path / "two", saved)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "devices", lambda: jax.local_devices()[:1])
        loaded = jr.load(tmp_path / "two")
    assert len(jax.tree.leaves(loaded)[0].devices()) == 1
    assert_close(future("sharded", loaded), future("sharded", saved))
    assert_close(loaded.sample(KEY, 8), saved.sample(KEY, 8))
    assert jr.transfer(loaded, kind.make(sampler)).size == saved.size
    jr.save(tmp_path / "one", loaded)
    assert_close(future("sharded", jr.load(tmp_path / "one", saved)), future("sharded", saved))


@pytest.mark.parametrize("format", ["format1", "format2"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"capacity": 2**30}, "manifest implies"),
        ({"leaf 3": "x: bfloat16[1000000, 1000000]"}, "manifest implies"),
        ({"the vmapped axes": [2**40]}, "manifest implies"),
        ({"sampler": "os.system"}, "cannot be rebuilt"),
        ({"leaf 0": "id: object[]"}, "cannot be rebuilt"),
        ({"from the future": 1}, "cannot be rebuilt"),
    ],
)
def test_a_manifest_that_the_files_do_not_bear_out_is_refused(format, change, message, tmp_path):
    shutil.copytree(FIXTURES / format / "items", tmp_path, dirs_exist_ok=True)
    manifest = json.loads((tmp_path / "jaxreplay.json").read_text())
    manifest["settings"] |= change
    if "checksum" in manifest:
        manifest["checksum"] = folders._checksum(manifest)
    (tmp_path / "jaxreplay.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        jr.load(tmp_path)
