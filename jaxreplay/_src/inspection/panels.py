"""Draws the portraits of pools. Only this module needs matplotlib."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from jaxreplay._src.inspection.portraits import Portrait

_BINS = 50
_DECADES = 12  # Priorities further below the largest are counted in the first bin.


def figure(portraits: list[Portrait]) -> Figure:
    """One block of panels for each pool, below one another."""
    heights = [3.8 if portrait.episodes is None else 6.6 for portrait in portraits]
    whole = plt.figure(figsize=(10, sum(heights)), layout="constrained")
    whole.get_layout_engine().set(h_pad=0.08, w_pad=0.08)  # type: ignore[union-attr,call-arg]
    blocks = whole.subfigures(len(portraits), height_ratios=heights, squeeze=False)
    for block, portrait in zip(blocks.flat, portraits, strict=True):
        _block(block, portrait)
    return whole


def _block(block: SubFigure, portrait: Portrait) -> None:
    """Each panel's label, as `Axes.get_label` gives it, is its name here."""
    rows: list[Any] = [
        ["fill"] * 2,
        ["ages", "ages" if portrait.priority is None else "priorities"],
    ]
    if portrait.episodes is not None:
        rows.append(["lengths" if portrait.episodes.returns is None else "returns", "lengths"])
    axes = block.subplot_mosaic(rows, height_ratios=[1, 14, 14][: len(rows)])
    draw = dict(fill=_fill, ages=_ages, priorities=_priorities, returns=_returns, lengths=_lengths)
    for name, ax in axes.items():
        ax.spines[["top", "right"]].set_visible(name == "fill")
        draw[name](ax, portrait)


def _fill(ax: Axes, portrait: Portrait) -> None:
    unit = "items" if portrait.config.storage == "items" else "steps"
    capacity = portrait.config.capacity * portrait.config.shards
    title = f"{portrait.held:,} of {capacity:,} {unit} held"
    if unit == "steps":
        title += f", which make {len(portrait.age):,} {portrait.config.storage}"
    if portrait.name is not None:
        name = portrait.name if len(portrait.name) <= 60 else f"{portrait.name[:57]}..."
        title = f"Pool {name!r}: {_percent(portrait.probability.sum())} of each batch\n{title}"
    # A user's name is never read as a formula.
    ax.set_title(title, loc="center", weight="bold", parse_math=False, usetex=False)
    ax.barh(0, portrait.held / capacity, height=1, color="C0")
    ax.set(xlim=(0, 1), ylim=(-0.5, 0.5), yticks=[], xticks=[0, 0.5, 1])
    ax.set_xticklabels(["empty", "half full", "full"])


def _ages(ax: Axes, portrait: Portrait) -> None:
    ax.set(title="Chance of a draw, by age", xlabel=_age_label(portrait), ylabel="share")
    if not len(portrait.age):
        return _say(ax, "Nothing can be drawn yet.")
    edges = _whole_edges(portrait.age.max())
    _shares(ax, portrait, portrait.age, edges)
    _newest_last(ax, edges)
    if portrait.probability.any():
        drawn = np.average(portrait.age, weights=portrait.probability)
        means = f"mean age {_number(drawn)} drawn, {_number(portrait.age.mean())} held"
        ax.set_title(f"{ax.get_title()}\n{means}")


def _priorities(ax: Axes, portrait: Portrait) -> None:
    assert portrait.priority is not None
    word = "mass" if portrait.config.sampler.uses("Custom") else "priority"
    ax.set(title=f"Chance of a draw, by {word}", xlabel=word, ylabel="share")
    if not (positive := portrait.priority[portrait.priority > 0]).size:
        return _say(ax, f"Every {word} is 0." if len(portrait.age) else "Nothing can be drawn yet.")
    high = positive.max()
    low = max(positive.min(), high / 10**_DECADES)
    margin = max(1.01, (10 / (high / low)) ** 0.5)  # The axis spans a decade at least.
    edges = np.geomspace(low / margin, high * margin, _BINS)
    if below := np.count_nonzero(portrait.priority < low):
        edges = np.insert(edges, 0, edges[0] ** 2 / edges[1])
        bound = f"below {low:.2g}" if positive.min() < low else "that are 0"
        ax.set_xlabel(f"{word} (the first bin has the {below:,} {bound})")
    _shares(ax, portrait, np.where(portrait.priority < low, edges[0], portrait.priority), edges)
    ax.set_xscale("log")
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    if high / low < 300:  # Powers of ten alone would leave the axis almost bare.
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter("{x:g}")
    if portrait.probability.any():
        running = np.cumsum(np.sort(portrait.probability)[::-1])
        few = int(np.searchsorted(running, running[-1] / 2 * (1 - 1e-6))) + 1
        half = f"half of the draws go to {few:,} of {len(running):,}"
        ax.set_title(f"{ax.get_title()}\n{half}")


def _shares(ax: Axes, portrait: Portrait, values: np.ndarray, edges: np.ndarray) -> None:
    """For each bin of `values`, its share of the pool's examples and of the pool's draws."""
    held, _ = np.histogram(values, edges)
    drawn, _ = np.histogram(values, edges, weights=portrait.probability)
    ax.stairs(held / held.sum(), edges, label="of the examples held", color="0.8", fill=True)
    ax.stairs(drawn / (drawn.sum() or 1), edges, label="of the draws", color="C0", linewidth=2)
    ax.set_ylim(0, 1.3 * ax.get_ylim()[1])  # room for the legend
    ax.yaxis.set_major_formatter(lambda share, _: _percent(share) if share <= 1 else "")
    ax.legend(loc="upper center", ncols=2, frameon=False)


def _returns(ax: Axes, portrait: Portrait) -> None:
    assert portrait.episodes is not None and portrait.episodes.returns is not None
    unit = "sum of rewards" + ", mean over agents" * (portrait.episodes.agents > 1)
    _by_episode(ax, portrait, portrait.episodes.returns, "Returns", unit)


def _lengths(ax: Axes, portrait: Portrait) -> None:
    assert portrait.episodes is not None
    _by_episode(ax, portrait, portrait.episodes.lengths, "Lengths", "steps")
    if ax.lines:
        ax.set_ylim(0, 1.05 * portrait.episodes.lengths.max())
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _by_episode(ax: Axes, portrait: Portrait, values: np.ndarray, what: str, unit: str) -> None:
    assert portrait.episodes is not None
    ages, finite = portrait.episodes.ages, np.isfinite(values)
    title = f"{what} of the {len(ages):,} whole episode{'s' * (len(ages) != 1)} held"
    if not finite.all():
        title += f"\n{np.count_nonzero(~finite):,} are NaN or infinite, and not shown"
    ax.set(title=title, xlabel=_age_label(portrait), ylabel=unit)
    if not finite.any():
        return _say(ax, "No whole episode is held." if not len(ages) else "")
    alpha = float(np.clip(300 / len(ages), 0.05, 0.8))
    ax.plot(ages[finite], values[finite], ".", color="0.5", alpha=alpha, rasterized=True)
    # Near the oldest row only short episodes can be whole, so a mean there would fake a trend.
    lengths = portrait.episodes.lengths
    fair = np.flatnonzero(finite & (ages <= (ages + lengths).max() - np.percentile(lengths, 95)))
    if (groups := min(len(fair) // 8, 25)) > 1:  # A line needs two points.
        parts = np.array_split(fair[np.argsort(ages[fair], kind="stable")], groups)
        means = ([x[part].mean() for part in parts] for x in (ages, values))
        ax.plot(*means, label="mean", color="C0", linewidth=2)
        ax.legend(loc="upper left", frameon=False)
    _newest_last(ax, _whole_edges(max(ages.max(), portrait.age.max(initial=0))))


def _whole_edges(oldest: int) -> np.ndarray:
    """Bins from 0 to `oldest` that each hold equally many whole numbers."""
    width = -(-(int(oldest) + 1) // _BINS)
    return np.arange(0, int(oldest) + 1 + width, width) - 0.5


def _newest_last(ax: Axes, edges: np.ndarray) -> None:
    """Time runs from left to right, so ages fall."""
    margin = 0.02 * (edges[-1] - edges[0])
    ax.set_xlim(edges[-1] + margin, edges[0] - margin)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def _age_label(portrait: Portrait) -> str:
    unit = "items" if portrait.config.storage == "items" else "steps of its environment"
    return f"age, in {unit} (newest on the right)"


def _say(ax: Axes, text: str) -> None:
    ax.text(0.5, 0.5, text, ha="center", va="center", color="0.4", transform=ax.transAxes)
    ax.set(xticks=[], yticks=[])


def _number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
