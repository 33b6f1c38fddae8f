"""The command `jaxreplay`, which looks at checkpoints."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.checkpoints.formats import VMAPPED
from jaxreplay._src.checkpoints.reader import Checkpoint, reading
from jaxreplay._src.config import BufferConfig
from jaxreplay._src.inspection.plot import plot

# The options that a checkpoint keeps as arrays, each with the samplers that have it.
_OPTIONS = {"alpha": ("Proportional", "RankBased"), "count": ("Recent",), "shares": ("Blend",)}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # A training job may hold the accelerator's memory.
    jax.config.update("jax_platforms", "cpu")
    try:
        if arguments.command == "plot":
            print(_plot(arguments.path, arguments.out, arguments.pool))
        else:
            print(reading(arguments.path, _info if arguments.command == "info" else _check))
    except (OSError, ValueError, TypeError, ImportError) as error:
        print(f"jaxreplay: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxreplay", description="Look at a jaxreplay checkpoint.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in {
        "info": "describe it, without reading its rows",
        "check": "verify every checksum, and exit with 1 if a file is damaged",
        "plot": "draw its fill, ages, priorities and episodes",
    }.items():
        command = commands.add_parser(
            name, help=purpose, description=f"Of a checkpoint: {purpose}."
        )
        command.add_argument("path", metavar="PATH", help="the checkpoint's folder or URL")
        if name == "plot":
            command.add_argument("out", metavar="OUT.png", help="a .png, .svg or .pdf to write")
            command.add_argument("--pool", help="in a mixture, the only pool to show")
    return parser


def _config(saved: Checkpoint) -> tuple[BufferConfig, tuple[int, ...]]:
    """The config, and the axes of a stack of buffers."""
    settings = dict(saved.settings)
    stacked_axes = tuple(settings.pop(VMAPPED))
    return BufferConfig.from_json(saved.manifest | {"settings": settings}), stacked_axes


def _info(saved: Checkpoint) -> str:
    config, stacked_axes = _config(saved)
    pools = [_values(saved, config, i, len(stacked_axes)) for i in range(len(config.pools))]
    size = "" if saved.nbytes is None else f"{state.in_units(saved.nbytes)} on disk, "
    return state.describe(config, pools, stacked_axes, f"{size}in format {saved.format}")


def _values(saved: Checkpoint, config: BufferConfig, pool: int, stacked: int) -> dict[str, Any]:
    """What `describe` shows of a pool beside its config. These arrays are small at any capacity."""
    own = config.pools[pool]
    names = {x: f"sampler-{x}" for x, samplers in _OPTIONS.items() if own.sampler.uses(*samplers)}
    if own.storage == "transitions":
        names["gamma"] = "storage-gamma"
    values = {key: saved.array(name, pool) for key, name in names.items()}
    if own.axis_name is not None:  # All shards have the same options.
        values = {key: x.take(0, stacked) for key, x in values.items()}
    held = saved.array("storage-held", pool)
    values["held"] = held.sum(tuple(range(stacked, held.ndim)), np.int64)
    return values | ({"share": saved.array("shares", None)[..., pool]} if config.names else {})


def _check(saved: Checkpoint) -> str:
    saved.verify()
    if saved.format == 1:
        return f"{saved.root} can be read whole. Its format, 1, has no checksums of its own."
    return f"{saved.root} is intact: all {len(saved.manifest['files']):,} files were verified."


def _plot(path: str, out: str, pool: str | None) -> str:
    config, _ = _config(Checkpoint.open(path))
    dtypes = {leaf.dtype for own in config.pools for leaf in own.example.leaves}
    if any(jax.dtypes.canonicalize_dtype(x, allow_extended_dtype=True) != x for x in dtypes):
        jax.config.update("jax_enable_x64", True)
    plot(path, pool=pool).savefig(out, format=Path(out).suffix[1:] or "png")
    return f"Wrote {out}."
