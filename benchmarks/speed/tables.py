"""Results as Markdown."""

import statistics
from typing import Any

from benchmarks.speed.agents import AGENTS

Workloads = dict[str, Any]  # as `benchmarks.speed` writes them, by name


def rounded(x: float) -> str:
    return f"{x:.2f}" if x < 1 else f"{x:.1f}" if x < 10 else f"{x:,.0f}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(x)} |" for x in (header, ["---"] * len(header), *rows))


def of_agents(columns: dict[str, Workloads], compiling: bool = False) -> str:
    """How many times as fast as flashbax each step runs, or else compiles."""

    def cells(names: list[str]) -> list[str]:
        ratios = (
            [x[name]["comparisons"][compiling]["ratio"] for name in names] for x in columns.values()
        )
        return [rounded(statistics.geometric_mean(own)) for own in ratios]

    rows = [[agent.title, *cells([name])] for name, agent in AGENTS.items()]
    return markdown(["Step", *columns], [*rows, ["Geometric mean", *cells([*AGENTS])]])
