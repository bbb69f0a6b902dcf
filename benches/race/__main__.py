"""Races Geminga against Pulsar, Kafka and JetStream on loopback, judges it by its targets, and draws the charts."""

import argparse
import json
import shlex
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import charts
import imports
import scenarios
import servers
import workloads
from results import Figures, Results


def noting_theft(run: Callable[[], Figures]) -> Figures:
    """Adds the share of the machine's time that its host gave to others, which shows first in latencies."""
    before, figures = servers.machine_seconds(), run()
    busy, idle, stolen = (now - then for now, then in zip(servers.machine_seconds(), before))
    return figures | {"stolen_percent": 100 * stolen / (busy + idle + stolen)}


def take_turns(name: str, runners: dict[str, Callable[[], Figures]], count: int, results: Results) -> None:
    """So that a noisy minute hits all systems alike."""
    runs: dict[str, list[Figures]] = {system: [] for system in runners}
    for _ in range(count):
        for system, run in runners.items():
            runs[system].append({key: round(figure, 2) for key, figure in noting_theft(run).items()})
            print(name, system, json.dumps(runs[system][-1]), flush=True)
            results.replace(name, system, runs[system])


def main() -> None:
    known = [*workloads.WORKLOADS, *scenarios.SCENARIOS, *scenarios.COMPARISONS, *imports.TOPIC_COUNTS]
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"what to run [default: all]: {', '.join(known)}")
    parser.add_argument("--runs", type=int, default=3, help="of each; 0 only judges and draws [default: 3]")
    parser.add_argument("--systems", default=",".join(servers.SYSTEMS), help="[default: %(default)s]")
    keys = ", ".join(workloads.BASE)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=N", help=f"changes the workloads: {keys}")
    parser.add_argument("--flags", default="", help="for Geminga in a race, as in --flags='--cluster-transport quic'")
    parser.add_argument("--out", type=Path, default=Path("target/race"), help="for results.json and the charts")
    args = parser.parse_args()
    systems, changes = args.systems.split(","), dict(pair.partition("=")[::2] for pair in args.set)
    unknown = [*set(args.names) - set(known), *set(systems) - set(servers.SYSTEMS), *set(changes) - set(workloads.BASE)]
    if unknown or not all(value.isdigit() for value in changes.values()):
        parser.error(f"unknown: {', '.join(unknown)}" if unknown else "--set takes whole numbers")

    results = Results(args.out / "results.json")
    for name in (args.names or known) if args.runs else []:
        runners: dict[str, Callable[[], Figures]]
        if name in scenarios.SCENARIOS:
            runners = {"geminga": scenarios.SCENARIOS[name]}
        elif name in scenarios.COMPARISONS:
            builds = ["geminga", *["earlier"] * ("earlier" in systems and servers.EARLIER_BINARY.exists())]
            runners = {build: partial(scenarios.COMPARISONS[name], build) for build in builds}
        elif name in imports.TOPIC_COUNTS:
            runners = {"geminga": partial(imports.measure, imports.TOPIC_COUNTS[name])}
        else:
            servers.install()
            load = workloads.BASE | workloads.WORKLOADS[name] | {key: int(value) for key, value in changes.items()}
            able = [system for system in systems if workloads.can_run(system, load)]
            runners = {system: partial(workloads.measure, system, load, shlex.split(args.flags)) for system in able}
        take_turns(name, runners, args.runs, results)
    charts.draw_all(results, args.out)
    for target in [*workloads.targets(results), *scenarios.targets(results), *imports.targets(results)]:
        print(target)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    main()
