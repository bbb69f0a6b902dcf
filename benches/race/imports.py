"""An import from a real Pulsar, beside plain readers that drain the same topics."""

import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import servers
from results import Figures, Results, Target
from servers import Server, Setup

MESSAGES = 2_000_000
TOPIC_COUNTS = {"import-10": 10, "import-1000": 1000}
TARGET = Setup(port=22650, http_port=22080)


def history(mode: str, source: Server, topics: int) -> float:
    java = [*servers.JAVA, "-Xmx2g", "-cp", str(servers.HOME / "load/lib/*")]
    argv = [*java, str(Path(__file__).with_name("History.java")), mode, source.url, str(topics), str(MESSAGES)]
    return float(subprocess.run(argv, capture_output=True, text=True, check=True).stdout.splitlines()[-1])


def stored(topic: int) -> int:
    url = f"http://127.0.0.1:{TARGET.http_port}/admin/v2/persistent/public/default/topic-{topic}/stats"
    with urllib.request.urlopen(url) as answer:
        return int(json.load(answer)["storageMessages"])


def measure(topics: int) -> Figures:
    """The import's time is the whole command's, with policies and positions. The readers' leaves out the JVM's start."""
    servers.install(["pulsar", "load"])
    with servers.running("pulsar", Setup()) as source, servers.running("geminga", TARGET):
        history("fill", source, topics)
        history("drain", source, topics)  # So that neither meets a cold broker.
        reading = history("drain", source, topics)
        line = f"import --with-messages --namespace public/default --from-admin http://127.0.0.1:{Setup.http_port}"
        argv = [str(servers.BINARY), *line.split(), "--admin-url", f"http://127.0.0.1:{TARGET.http_port}"]
        start = time.monotonic()
        _, status, usage = os.wait4(subprocess.Popen(argv, stdout=subprocess.DEVNULL).pid, 0)
        importing = time.monotonic() - start
        if status or sum(map(stored, range(topics))) != MESSAGES:
            raise SystemExit("the import has failed")
    return {"reader_per_s": MESSAGES / reading, "import_per_s": MESSAGES / importing, "mib": usage.ru_maxrss / 1024}


def targets(results: Results) -> Iterator[Target]:
    for name in TOPIC_COUNTS:
        if got := results.medians(name, "geminga"):
            yield Target(f"{name}: over plain readers", got["import_per_s"] / got["reader_per_s"], least=0.8)
            yield Target(f"{name}: MiB", got["mib"], most=300)
