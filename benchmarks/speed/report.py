"""The tables and chart of docs/performance.md.

python -m benchmarks.speed.report CHART.png RUN.json ...

Runs with the same setting share a column.
"""

import json
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.speed import tables
from benchmarks.speed.agents import AGENTS
from benchmarks.speed.tables import Workloads


def read(files: list[str]) -> dict[str, Workloads]:
    columns: dict[str, Workloads] = {}
    for file in files:
        run = json.loads(Path(file).read_text())
        device, jax = run["setting"].split(",")[0], re.findall(r"jax ([\d.]+)", run["setting"])[0]
        name = f"JAX {jax}" if device == "cpu" else f"{device}, JAX {jax}"
        columns.setdefault(name, {}).update(run["workloads"])
    return columns


def others(workloads: Workloads) -> str:
    rows = [
        [workload["title"], c["ours"], c["peer"], *map(tables.rounded, (c["our"], c["ratio"]))]
        for name, workload in workloads.items()
        for c in workload["comparisons"]
        if name not in AGENTS and c["figure"] == "microseconds"
    ]
    return tables.markdown(["Workload", "Ours", "Peer", "Our µs", "Times as fast"], rows)


def chart(columns: dict[str, Workloads], path: str) -> None:
    figure, ax = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for i, (name, column) in enumerate(columns.items()):
        found = [column[agent]["comparisons"][0] for agent in AGENTS]
        ax.errorbar(
            [c["ratio"] for c in found],
            [y + 0.18 * (i - (len(columns) - 1) / 2) for y in range(len(found))],
            xerr=[[abs(c[end] - c["ratio"]) for c in found] for end in ("low", "high")],
            fmt="os^D"[i % 4],
            markersize=4,
            linewidth=1,
            label=name,
        )
    ax.axvline(1, color="black", linewidth=1)
    ax.set_yticks(range(len(AGENTS)), [agent.title for agent in AGENTS.values()])
    ax.set(xscale="log", xlabel="times as fast as flashbax (left of the line: slower)")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.invert_yaxis()
    ax.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=len(columns))
    plt.savefig(path, dpi=90)


if __name__ == "__main__":
    columns = read(sys.argv[2:])
    chart(columns, sys.argv[1])
    agents = (tables.of_agents(columns, compiling) for compiling in (False, True))
    print(*agents, *map(others, columns.values()), sep="\n\n")
