"""Race jaxreplay against its peers: python -m benchmarks.speed [workload ...] [--json FILE]"""

import argparse
import gc
import importlib.metadata
import json
import os
import platform
import statistics
from pathlib import Path
from typing import Any

import jax

from benchmarks.common.peers import HAS_CPPRB
from benchmarks.common.timing import race
from benchmarks.speed import tables
from benchmarks.speed.agents import AGENTS
from benchmarks.speed.workloads import WORKLOADS, Target, rank_step_times

Results = dict[str, dict[str, Any]]


def compare(target: Target, results: Results) -> dict[str, Any] | None:
    """How many times as fast we are as the target's peer: the median over rounds, and the range."""
    names = [name for name in results if name.startswith(target.peer)]
    if not names or target.ours not in results:
        return None
    ours = results[target.ours]
    peer = results[min(names, key=lambda name: results[name]["microseconds"])]
    ratios = [peer[target.figure] / ours[target.figure]]
    if target.figure == "microseconds":
        ratios = [b / a for a, b in zip(ours["rounds"], peer["rounds"], strict=True)]
    spread = {"ratio": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}
    return target._asdict() | spread | {"our": ours[target.figure], "their": peer[target.figure]}


def report(title: str, results: Results, comparisons: list[dict[str, Any]]) -> None:
    print(
        f"\n{title}\n  {'':36}{'us a step':>11}{'range':>21}"
        f"{'compile s':>11}{'state MB':>10}{'scratch MB':>12}"
    )
    for name, x in results.items():
        spread = f"{min(x['rounds']):,.1f} - {max(x['rounds']):,.1f}"
        line = f"  {name:36}{x['microseconds']:>11,.1f}{spread:>21}"
        if x["compile_seconds"] is not None:
            line += f"{x['compile_seconds']:>11.2f}{x['state_bytes'] / 1e6:>10,.1f}"
            line += f"{x['scratch_bytes'] / 1e6:>12.2f}"
        print(line)
    for c in comparisons:
        verdict = "" if c["times"] is None else "met" if c["ratio"] >= c["times"] else "MISSED"
        goal = verdict and f"; target {c['times']:.3g}: {verdict}"
        figure = "" if c["figure"] == "microseconds" else " to compile"
        print(
            f"  -> {c['ours']}: {c['ratio']:.2f} ({c['low']:.2f} - {c['high']:.2f}) times as fast"
            f"{figure} as {c['peer']}{goal}",
            flush=True,
        )


def setting() -> str:
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    packages = ["jax", "flashbax", *["cpprb"] * HAS_CPPRB]
    versions = (f"{name} {importlib.metadata.version(name)}" for name in packages)
    return ", ".join([machine, f"Python {platform.python_version()}", *versions])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")

    print(setting() + ("" if HAS_CPPRB else "; cpprb is not installed"))
    everything: dict[str, Any] = {"setting": setting(), "workloads": {}}
    for name in args.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        results = race(workload.field())
        comparisons = [c for target in workload.targets if (c := compare(target, results))]
        report(workload.title, results, comparisons)
        if name == "rank":
            times = rank_step_times()
            everything["worst rank step"] = max(times)
            print(f"  one call: median {statistics.median(times):,.0f} us, worst {max(times):,.0f}")
        entry = {"title": workload.title, "results": results, "comparisons": comparisons}
        everything["workloads"][name] = entry
        if args.json:
            args.json.write_text(json.dumps(everything))
        gc.collect()
    if everything["workloads"].keys() >= AGENTS.keys():
        print("\n" + tables.of_agents({"Times as fast": everything["workloads"]}))
