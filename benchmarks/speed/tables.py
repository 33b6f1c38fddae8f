"""Results as Markdown."""

import statistics
from typing import Any

from benchmarks.speed.agents import AGENTS

Workloads = dict[str, Any]  # as `benchmarks.speed` writes them, by name


def rounded(x: float) -> str:
    return f"{x:.2f}" if x < 1 else f"{x:.1f}" if x < 10 else f"{x:,.0f}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(x)} |" for x in (header, ["---"] * len(header), *rows))


def of_agents(columns: dict[str, Workloads]) -> str:
    """Times as fast as flashbax, to run and, in brackets, to compile. Our time is the first's."""

    def cell(speeds: list[float], compiles: list[float]) -> str:
        return "{} ({})".format(
            *(rounded(statistics.geometric_mean(x)) for x in (speeds, compiles))
        )

    def cells(names: list[str]) -> list[str]:
        found = ([column[name]["comparisons"] for name in names] for column in columns.values())
        return [cell([x[0]["ratio"] for x in own], [x[1]["ratio"] for x in own]) for own in found]

    first = next(iter(columns.values()))
    rows = [
        [agent.title, rounded(first[name]["comparisons"][0]["our"]), *cells([name])]
        for name, agent in AGENTS.items()
    ]
    return markdown(
        ["Step", "Our µs", *columns], [*rows, ["Geometric mean", "", *cells([*AGENTS])]]
    )
