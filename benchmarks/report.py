"""The tables and chart of docs/performance.md: python -m benchmarks.report CHART.png RUN.json ...

Runs with the same setting share a column.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Row = tuple[str, str]  # what is timed, and the peer
Column = dict[Row, dict[str, Any]]


def _name(setting: str) -> str:
    device, jax = setting.split(",")[0], re.findall(r"jax ([\d.]+)", setting)[0]
    return f"JAX {jax}" if device == "cpu" else f"{device}, JAX {jax}"


def read(files: list[str]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for file in files:
        run = json.loads(Path(file).read_text())
        for workload in run["workloads"].values():
            for c in workload["comparisons"]:
                if c["figure"] == "microseconds":
                    part = c["ours"].removeprefix("ours").strip()
                    title = f"{workload['title']}: {part}" if part else workload["title"]
                    peer = c["peer"].removesuffix(f" {part}")
                    columns.setdefault(_name(run["setting"]), {})[title, peer] = c
    return columns


def _rounded(x: float) -> str:
    return f"{x:.2f}" if x < 1 else f"{x:.1f}" if x < 10 else f"{x:,.0f}"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(x)} |" for x in (header, ["---"] * len(header), *rows))


def against_flashbax(columns: dict[str, Column]) -> str:
    """Our time is that of the first column."""
    rows = [
        [row[0], _rounded(c["our"])]
        + [_rounded(x[row]["ratio"]) if row in x else "" for x in columns.values()]
        for row, c in next(iter(columns.values())).items()
        if row[1] == "flashbax"
    ]
    return _markdown(["Workload", "Our µs", *columns], rows)


def against_others(column: Column) -> str:
    peers = {"cpprb": ("cpprb",), "NumPy": ("numpy", "a NumPy ring")}
    rows: dict[str, list[str]] = {}
    for (title, peer), c in column.items():
        for i, names in enumerate(peers.values(), 2):
            if peer in names:
                rows.setdefault(title, [title, _rounded(c["our"]), "", ""])[i] = _rounded(
                    c["ratio"]
                )
    return _markdown(["Workload", "Our µs", *peers], list(rows.values()))


def chart(columns: dict[str, Column], path: str) -> None:
    rows = [row for row in next(iter(columns.values())) if row[1] == "flashbax"]
    figure, ax = plt.subplots(figsize=(8.5, 1 + len(rows) / 4), layout="constrained")
    for i, (name, column) in enumerate(columns.items()):
        found = [(y, column[row]) for y, row in enumerate(rows) if row in column]
        ax.errorbar(
            [c["ratio"] for _, c in found],
            [y + 0.22 * (i - (len(columns) - 1) / 2) for y, _ in found],
            xerr=[[abs(c[end] - c["ratio"]) for _, c in found] for end in ("low", "high")],
            fmt="os^"[i % 3],
            markersize=4,
            linewidth=1,
            label=name,
        )
    ax.axvline(1, color="black", linewidth=1)
    ax.set_yticks(range(len(rows)), [title for title, _ in rows])
    ax.set(xscale="log", xlabel="times as fast as flashbax (left of the line: slower)")
    ax.set_xticks([0.5, 1, 2, 5, 10, 20, 50], minor=False)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=len(columns))
    plt.savefig(path, dpi=90)


if __name__ == "__main__":
    found = read(sys.argv[2:])
    chart(found, sys.argv[1])
    print(against_flashbax(found), against_others(next(iter(found.values()))), sep="\n\n")
