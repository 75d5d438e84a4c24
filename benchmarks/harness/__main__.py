"""The command behind `benchmarks/compare`."""

import argparse
import json
import os
import platform
import signal
import sys
import time
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from benchmarks.harness import sandbox, table
from benchmarks.sides import ROOT, STATE, BenchError

NAMES = [*(row.name for row in table.ROWS), "router", "sweep"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "benchmarks/compare",
        description="Measure ensemble-serving beside other servers. See benchmarks/README.md.",
        epilog="rows:\n  " + "\n  ".join(NAMES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="+", metavar="ROW", help="a row, its first words (such as `text`), or `all`")
    add("--pairs", type=int, default=3, help="turns for each side (default 3)")
    add("--seconds", type=int, default=3, help="the least length of a turn (default 3)")
    add(
        "--set",
        type=yaml.safe_load,
        default={},
        metavar="YAML",
        help="our settings, such as '{instances: 2}'",
    )
    add("--alone", action="store_true", help="run only our side, and show each process's CPU time")
    add("--profile", action="store_true", help="as --alone, with py-spy's busiest lines")
    add(
        "--json",
        type=Path,
        default=STATE / time.strftime("results-%Y%m%d-%H%M%S.json"),
        help="for every sample",
    )
    add("--plot", type=Path, default=ROOT / "docs/latency.svg", help="where `sweep` draws")
    options = parser.parse_args()
    options.names = set()
    for word in options.rows:
        # A whole name means that row only, though it may also begin another.
        found = [word] if word in NAMES else [n for n in NAMES if word == "all" or n.startswith(f"{word}-")]
        if not found:
            parser.error(f"there is no row {word!r}; --help lists them")
        options.names.update(found)
    if min(options.pairs, options.seconds) < 1 or not isinstance(options.set, dict):
        parser.error("--pairs and --seconds must be at least 1, and --set a mapping")
    options.alone |= options.profile
    return options


def fetch(rows: list[table.Row]) -> None:
    from benchmarks.harness import workloads

    for name in {row.ours.workload for row in rows}:
        workloads.get(name).fetch()


def run(options: argparse.Namespace, rows: list[table.Row], results: dict[str, Any]) -> None:
    # These import torch, which `--help` should not wait for.
    from benchmarks.harness import alone, pairs, router, sweep

    groups = [list(group) for _, group in groupby(rows, lambda row: (row.ours, row.load))]
    if options.alone:
        for row, *_ in groups:
            results[row.name] = alone.measure(row, options.set, options.seconds, options.profile)
        return

    print(pairs.HEADER, flush=True)
    servers = pairs.Servers(options.set)
    while groups:
        group = groups.pop(0)
        try:
            for result in pairs.compare(group, servers, options.pairs, options.seconds):
                results[result.row.name] = {
                    **asdict(result),
                    "ratios": result.ratios,
                    "result": result.verdict,
                }
                print(result, flush=True)
        except BenchError as error:  # the other rows are still worth having
            for row in group:
                results.setdefault("failed", {})[row.name] = str(error)
                print(f"| {row.name} | - | - | - | - | - | FAILED: {error} |", flush=True)
        servers.keep_only(side for group in groups for row in group for side in (row.ours, row.peer))
    if "router" in options.names:
        results["router"] = [router.measure(options.set, options.seconds) for _ in range(options.pairs)]
        print(router.lines(results["router"]), flush=True)
    if "sweep" in options.names:
        results["sweep"] = sweep.measure(servers, max(options.seconds // 2, 1))
        servers.keep_only(())
        options.plot.write_text(sweep.plot(results["sweep"]))
        print(f"\nThe plot is in {options.plot}")


def main() -> None:
    options = parse()
    rows = [row for row in table.ROWS if row.name in options.names]
    if not sandbox.is_inside():
        peers = [row.peer for row in rows]
        if "sweep" in options.names:
            peers += [side for sides in table.SWEEP.values() for side in sides]
        sandbox.require(["wrk", *("h2load" for row in rows if row.load.protocol == "grpc")])
        sandbox.install(["py-spy"] * options.profile if options.alone else [peer.server for peer in peers])
        fetch(rows)
        sandbox.enter()

    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit("terminated")
    )  # a namespace's first process has no default
    cpu = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), "")
    cores = len(os.sched_getaffinity(0))
    machine = (
        f"{cores} cores of {cpu.partition(': ')[2] or platform.machine()}, Python {platform.python_version()}"
    )
    print(f"{machine}; {options.pairs} pair(s) of at least {options.seconds} s\n", flush=True)
    results: dict[str, Any] = {"machine": machine}
    started = time.monotonic()
    try:
        run(options, rows, results)
    except BenchError as error:
        sys.exit(str(error))
    finally:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(results, indent=1))
        print(f"\nEvery sample is in {options.json}; this took {time.monotonic() - started:.0f} s")
    sys.exit(1 if "failed" in results else 0)


if __name__ == "__main__":
    main()
