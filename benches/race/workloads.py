"""The workloads that every system runs through its stock Java client, and what Geminga aims for in each."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import servers
from results import Figures, Results, Target

BASE = {
    "copies": 1, "topics": 1, "size": 1024, "batch": 1 << 20, "rate": 0, "backlog": 0, "window": 30_000,
    "warmup": 12, "seconds": 12, "transaction": 0, "keyed": 0,
}  # fmt: skip
WORKLOADS: dict[str, dict[str, int]] = {
    "stream": {},
    "small": {"size": 100, "window": 100_000},
    "unbatched": {"batch": 0, "window": 4000},
    "topics": {"topics": 200, "batch": 1 << 17},
    "fan-in": {"topics": 500, "keyed": 20, "size": 128, "batch": 0, "window": 10_000, "warmup": 25},
    "three-copies": {"copies": 3, "topics": 3, "warmup": 20},
    "catch-up": {"backlog": 2000},
    "latency": {"rate": 2000, "batch": 0, "warmup": 25},
    "latency-three-copies": {"rate": 1000, "batch": 0, "copies": 3, "warmup": 30},
    "transactions-of-1": {"transaction": 1, "topics": 16, "batch": 0, "warmup": 20},
    "transactions-of-100": {"transaction": 100, "topics": 16, "warmup": 20},
}
# Over the best peer's: the least for messages a second, and the most for the servers' CPU a message.
AIMS = {
    "stream": (1.5, 1 / 3),
    "small": (1, 1 / 3),
    "unbatched": (2, 1 / 5),
    "topics": (1.5, 1 / 3),
    "fan-in": (3.5, 1 / 10),
    "three-copies": (1.3, 1 / 2),
    "catch-up": (1, 1),
}


def can_run(system: str, load: dict[str, int]) -> bool:
    if system == "earlier":  # The first release has no transactions.
        return servers.EARLIER_BINARY.exists() and not load["transaction"]
    if load["keyed"]:
        return system in servers.SPEAKING_PULSAR
    # At a sync a message, JetStream would need ten minutes to store a backlog. It has no transactions.
    return not (system == "jetstream" and (load["backlog"] or load["transaction"]))


def measure(system: str, load: dict[str, int], flags: list[str]) -> Figures:
    if system == "jetstream":  # It refuses publishes beyond a bounded queue.
        load = load | {"window": min(load["window"], 4000)}
    setup = servers.Setup(copies=load["copies"], settings=flags, has_transactions=load["transaction"] > 0)
    with servers.running(system, setup) as server:
        arguments = load | {"url": server.url, "folder": server.folder, "pids": ",".join(map(str, server.pids))}
        java = [*servers.JAVA, "-Xms2g", "-Xmx2g", "-cp", str(servers.HOME / "load/lib/*")]
        argv = [*java, str(Path(__file__).with_name("Load.java")), *(f"{k}={v}" for k, v in arguments.items())]
        done = subprocess.run(argv, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{system}: {done.stderr.strip()[-600:]}")
        figures: Figures = json.loads(done.stdout.splitlines()[-1])
        if load["transaction"]:
            figures["commits_per_s"] = figures["messages_per_s"] / load["transaction"]
        elif not load["rate"]:  # At full speed, latency only measures how long the queues are.
            del figures["p50_ms"], figures["p99_ms"]
        return figures | {"memory_mib": server.memory_mib()}


def against_earlier(workload: str, ours: Figures, earlier: Figures) -> Iterator[Target]:
    for key in ("messages_per_s", "server_cpu_us", "p50_ms"):
        if key in ours:
            name, ratio = f"{workload}: {key} over the earlier build's", ours[key] / earlier[key]
            yield Target(name, ratio, least=0.95) if key == "messages_per_s" else Target(name, ratio, most=1.05)


def targets(results: Results) -> Iterator[Target]:
    for workload in WORKLOADS:
        ours = results.medians(workload, "geminga")
        if ours and (earlier := results.medians(workload, "earlier")):
            yield from against_earlier(workload, ours, earlier)
        if not ours or not results.of_peers(workload, "memory_mib"):
            continue
        if workload in AIMS:
            rate, cpu = AIMS[workload]
            fastest = max(results.of_peers(workload, "messages_per_s"))
            yield Target(f"{workload}: messages/s over the best peer's", ours["messages_per_s"] / fastest, least=rate)
            limits = {"server_cpu_us": cpu}
        elif "commits_per_s" in ours:
            fastest = max(results.of_peers(workload, "commits_per_s"))
            yield Target(f"{workload}: commits/s over the best peer's", ours["commits_per_s"] / fastest, least=2)
            limits = {"p99_ms": 1 / 2}
        else:
            limits = {"p50_ms": 1 / 2, "p99_ms": 1 / 3} if workload == "latency" else {"p50_ms": 1, "p99_ms": 1 / 2}
        for key, most in limits.items():
            lowest = min(results.of_peers(workload, key))
            yield Target(f"{workload}: {key} over the best peer's", ours[key] / lowest, most=most)
        if on_the_jvm := results.of_peers(workload, "memory_mib", ("pulsar", "pulsar5", "kafka")):
            share = ours["memory_mib"] / min(on_the_jvm)
            yield Target(f"{workload}: memory over Pulsar's or Kafka's", share, most=1 / 2)
