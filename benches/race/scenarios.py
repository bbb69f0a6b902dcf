"""What is measured of Geminga alone, through `geminga perf`, and what it aims for there."""

import json
import mmap
import os
import resource
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import servers
from results import Figures, Results, Target
from servers import Server, Setup

ADMIN_URL = f"http://127.0.0.1:{Setup.http_port}"
TLS_PORT = Setup.port + 1
MIB = 1 << 20


@dataclass
class Outcome:
    per_second: float
    p99_ms: float
    server_cpu_us: float
    client_cpu_us: float


def started(copies: int = 1, flags: str = "", system: str = "geminga") -> AbstractContextManager[Server]:
    return servers.running(system, Setup(copies=copies, settings=flags.split()))


def command(line: str, url: str = "", binary: Path = servers.BINARY) -> str:
    environment = os.environ | {"GEMINGA_ADMIN_URL": ADMIN_URL, "GEMINGA_URL": url}
    argv = [str(binary), *line.split()]
    return subprocess.run(argv, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def perf(server: Server, line: str, url: str = "") -> Outcome:
    """The CPU includes connecting and any warm-up, so runs that report it have no warm-up."""

    def cpu_seconds() -> tuple[float, float]:
        return server.cpu_seconds(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = cpu_seconds()
    report = json.loads(command(f"perf {line} --quiet --json", url or server.url, server.binary))
    figures = report["received"] or report["sent"]
    cpu = [(now - then) * 1e6 / figures["messages"] for now, then in zip(cpu_seconds(), before)]
    return Outcome(figures["messagesPerSecond"], figures["latencyMs"]["p99"], *cpu)


def disk() -> Figures:
    """The limit for anything that syncs: large direct writes to a new file, each followed by fdatasync."""
    block = mmap.mmap(-1, 8 * MIB)
    block.write(os.urandom(len(block)))
    os.sync()
    with tempfile.TemporaryDirectory() as folder:
        file = os.open(f"{folder}/data", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        start, written = time.monotonic(), 0
        while time.monotonic() - start < 8:
            written += os.write(file, block)
            os.fdatasync(file)
        seconds = time.monotonic() - start
        os.close(file)
    return {"disk_bytes_per_s": written / seconds}


def sdk() -> Figures:
    figures = disk()
    for name, size in (("large", "1K"), ("small", "100B")):
        with started() as server:
            outcome = perf(server, f"both --size {size} -d 8s")
            figures |= {f"{name}_per_s": outcome.per_second, f"{name}_cpu_us": outcome.server_cpu_us}
    return figures


def sdk_cpu(system: str) -> Figures:
    with started(system=system) as server:
        outcome = perf(server, "both -d 6s")
        return {"per_s": outcome.per_second, "server_us": outcome.server_cpu_us, "client_us": outcome.client_cpu_us}


def first_sends(system: str) -> Figures:
    """One message for each of 10,000 new topics, all due within 10 ms."""
    with started(system=system) as server:
        return {"p99_ms": perf(server, "produce --topics 10000 -n 10000 --rate 1000000 -d 10m").p99_ms}


def keep_topics_busy(server: Server, count: int) -> Figures:
    """The whole machine's CPU includes the client, and the kernel's threads that write the page cache back."""

    def cpu_seconds() -> tuple[float, float]:
        return server.cpu_seconds(), servers.machine_seconds()[0]

    def messages() -> float:
        with urllib.request.urlopen(f"{ADMIN_URL}/metrics", timeout=30) as page:
            lines = page.read().decode().splitlines()
        return next(float(it.split()[-1]) for it in lines if it.startswith("geminga_bookie_received_bytes")) / 1024

    with ThreadPoolExecutor() as pool:
        load = pool.submit(perf, server, f"both --topics {count} -d 30s")
        # Leaves out the subscribing and the first sends at its start, and the unsubscribing at its end.
        while not load.done() and messages() < 32 * count:
            time.sleep(1)
        before, stored, began = cpu_seconds(), messages(), time.monotonic()
        time.sleep(15)
        after, taken, seconds = cpu_seconds(), messages() - stored, time.monotonic() - began
        load.result()
        own, whole = ((now - then) * 1e6 / taken for now, then in zip(after, before))
        return {"per_s": taken / seconds, "cpu_us": own, "machine_cpu_us": whole}


def many_topics(system: str) -> Figures:
    with started(system=system) as server:
        return keep_topics_busy(server, 10_000) | {"memory_mib": server.memory_mib()}


def transports() -> Figures:
    figures = {}
    for name, url in (("tls", f"pulsar+ssl://127.0.0.1:{TLS_PORT}"), ("quic", f"pulsar+quic://127.0.0.1:{Setup.port}")):
        with started(flags=f"--tls-port {TLS_PORT}") as server:
            line = f"both -d 5s --warmup 1s --tls-ca {server.folder}/data/certs/ca.pem"
            figures[f"client_{name}"] = perf(server, line, url).per_second
        with started(3, f"--cluster-transport {name}") as server:
            figures[f"nodes_{name}"] = perf(server, "both --topics 3 -d 5s --warmup 1s").per_second
    return figures


def sharing() -> Figures:
    figures = {}
    for kind, consumers in (("Exclusive", 1), ("Shared", 16), ("Key_Shared", 16)):
        with started() as server:
            figures[kind] = perf(server, f"both -t {kind} --consumers {consumers} -d 5s --warmup 1s").per_second
    return figures


def reclaim_as_it_comes() -> None:
    command("namespaces set-retention public/default --time -1 --size 256M")


def deleting() -> Figures:
    figures: Figures = {}
    for name in ("keeping", "deleting"):
        with started() as server:
            if name == "deleting":
                reclaim_as_it_comes()
            figures[f"{name}_per_s"] = perf(server, "both -d 10s --warmup 2s").per_second
            half = int(figures["keeping_per_s"] / 2)
            figures[f"{name}_p99_ms"] = perf(server, f"both -d 10s --warmup 2s --rate {half}").p99_ms
    return figures


def level() -> Figures:
    """Ten minutes at full speed under a retention of 256 MiB."""
    with started() as server, ThreadPoolExecutor() as pool:
        reclaim_as_it_comes()
        load, sizes = pool.submit(perf, server, "both -d 10m"), []
        while not load.done():
            sizes.append(server.disk_bytes() / MIB)
            time.sleep(1)
        fifth = len(sizes) // 5
        early, late = sum(sizes[fifth : 2 * fifth]) / fifth, sum(sizes[-fifth:]) / fifth
        return {"per_s": load.result().per_second, "early_mib": early, "late_mib": late, "peak_mib": max(sizes)}


def neighbours() -> Figures:
    """Bookies read with direct I/O, so whatever has left the broker's cache is cold."""
    count, tail = 3_000_000, "both tail --rate 2000 --disable-batching"
    with started() as server, ThreadPoolExecutor() as pool:
        perf(server, f"produce backlog -n {count} -d 10m")
        figures = {"cold_per_s": perf(server, "consume backlog -s alone --idle 1s -d 10m").per_second}
        seconds = max(1, int(count / figures["cold_per_s"]))
        figures["tail_p99_ms"] = perf(server, f"{tail} -d {seconds}s --warmup 1s").p99_ms
        reading = pool.submit(perf, server, "consume backlog -s beside --idle 1s -d 10m")
        figures["tail_beside_p99_ms"] = perf(server, f"{tail} -d {seconds}s").p99_ms
        reading.result()

        perf(server, f"produce fan -n {count // 6} -d 10m")
        command("topics unload fan")
        before = server.bytes_read()
        perf(server, "consume fan --subscriptions 10 --idle 1s -d 10m")
        return figures | {"reads_for_ten": (server.bytes_read() - before) / (count // 6 * 1024)}


def discarding() -> Figures:
    """Latency while another program deletes files. That matters where the file system discards what it frees."""
    tail = "both --rate 2000 --disable-batching -d 8s --warmup 1s"
    with started() as server, ThreadPoolExecutor() as pool:
        files, block = [server.folder / f"other-{number}" for number in range(16)], os.urandom(8 * MIB)
        for path in files:
            with path.open("wb") as file:
                file.writelines([block] * 32)
        os.sync()
        time.sleep(5)
        figures = {"alone_p99_ms": perf(server, tail).p99_ms}
        beside = pool.submit(perf, server, tail)
        time.sleep(1)
        for path in files:
            path.unlink()
            time.sleep(0.4)
        return figures | {"beside_p99_ms": beside.result().p99_ms}


def grown(name: str, small: int, run: Callable[[Server, int], float]) -> Figures:
    figures: Figures = {}
    for label, count in (("small", small), ("large", 10 * small)):
        with started() as server:
            figures |= {f"{name}_{label}_cpu_us": run(server, count), f"{name}_{label}_mib": server.memory_mib()}
    return figures


def growth() -> Figures:
    def with_topics(server: Server, count: int) -> float:
        return keep_topics_busy(server, count)["cpu_us"]

    def with_segments(server: Server, count: int) -> float:
        command("namespaces set-rollover public/default --segment-size 1M")
        perf(server, f"produce -n {count * 1024} -d 10m")
        return perf(server, "both -n 200000 -d 10m").server_cpu_us

    def with_backlog(server: Server, count: int) -> float:
        command("topics create perf")
        command("topics create-subscription perf -s behind")
        perf(server, f"produce -n {count} -d 10m")
        return perf(server, "both -n 1000000 -d 10m").server_cpu_us

    return (
        grown("topics", 1000, with_topics)
        | grown("segments", 400, with_segments)
        | grown("backlog", 400_000, with_backlog)
    )


def restart() -> Figures:
    """From `kill -9` under 10 GB to the receipt of a new message on that topic."""
    with started() as server:
        perf(server, "produce -n 10000000 -d 30m")
        server.kill()
        began = time.monotonic()
        servers.geminga(server, Setup())
        server.wait_for(lambda: servers.listening(Setup.port))
        command("produce perf -m hello", server.url)
        return {"seconds": time.monotonic() - began}


SCENARIOS = {
    run.__name__: run for run in (sdk, transports, sharing, deleting, level, neighbours, discarding, growth, restart)
}
# An earlier build runs these too, with its own client.
COMPARISONS = {run.__name__.replace("_", "-"): run for run in (sdk_cpu, first_sends, many_topics)}


def targets(results: Results) -> Iterator[Target]:
    if (got := results.medians("sdk-cpu", "geminga")) and (earlier := results.medians("sdk-cpu", "earlier")):
        ratio = (got["server_us"] + got["client_us"]) / (earlier["server_us"] + earlier["client_us"])
        yield Target("sdk-cpu: client and server over the earlier build's", ratio, most=2 / 3)
    if got := results.medians("first-sends", "geminga"):
        yield Target("first-sends: p99_ms", got["p99_ms"], most=1000)
    if (got := results.medians("many-topics", "geminga")) and (earlier := results.medians("many-topics", "earlier")):
        for key, most in (("cpu_us", 1 / 2), ("memory_mib", 1 / 3)):
            yield Target(f"many-topics: {key} over the earlier build's", got[key] / earlier[key], most=most)
    if got := results.medians("sdk", "geminga"):
        yield Target("sdk: 1 KiB over the disk's rate", got["large_per_s"] * 1024 / got["disk_bytes_per_s"], least=0.8)
        if peers := results.of_peers("small", "messages_per_s"):
            yield Target("sdk: 100 bytes over the best peer's", got["small_per_s"] / max(peers), least=2)
    if got := results.medians("transports", "geminga"):
        for link in ("client", "nodes"):
            yield Target(f"transports: QUIC over TLS, {link}", got[f"{link}_quic"] / got[f"{link}_tls"], least=0.5)
    if got := results.medians("sharing", "geminga"):
        for kind in ("Shared", "Key_Shared"):
            yield Target(f"sharing: {kind} over Exclusive", got[kind] / got["Exclusive"], least=0.7)
    if got := results.medians("deleting", "geminga"):
        yield Target("deleting: messages/s over keeping", got["deleting_per_s"] / got["keeping_per_s"], least=0.95)
        yield Target("deleting: p99 over keeping", got["deleting_p99_ms"] / got["keeping_p99_ms"], most=1.5)
    if got := results.medians("level", "geminga"):
        yield Target("level: the disk at the end over early on", got["late_mib"] / got["early_mib"], most=1.1)
    if got := results.medians("neighbours", "geminga"):
        if peers := results.of_peers("catch-up", "messages_per_s"):
            yield Target("neighbours: a cold read over the best peer's", got["cold_per_s"] / max(peers), least=1.5)
        yield Target("neighbours: p99 beside it over alone", got["tail_beside_p99_ms"] / got["tail_p99_ms"], most=1.5)
        yield Target("neighbours: reads of a backlog for ten subscriptions", got["reads_for_ten"], most=1.1)
    if got := results.medians("growth", "geminga"):
        for name in ("topics", "segments", "backlog"):
            for key, most in (("cpu_us", 1.5), ("mib", 10)):
                ratio = got[f"{name}_large_{key}"] / got[f"{name}_small_{key}"]
                yield Target(f"growth: {key} at ten times the {name}", ratio, most=most)
    if got := results.medians("restart", "geminga"):
        yield Target("restart: seconds", got["seconds"], most=2)
