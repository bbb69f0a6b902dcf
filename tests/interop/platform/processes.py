"""Runs programs in the current directory, where each leaves a log, and waits for what they do."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar

GEMINGA = os.environ["GEMINGA"]
PATIENCE = 60


def run(*argv: str) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)
    if done.returncode:
        raise Failed(f"{' '.join(argv)}: {done.stderr}")
    return done.stdout.strip()


class Failed(Exception):
    """A program has exited with an error."""


def until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"it never came true that {what}"
        time.sleep(0.05)


def secret_file(name: str, text: str) -> str:
    Path(name).touch(0o600)
    Path(name).write_text(text)
    return str(Path(name).resolve())


def connections(pid: int, port: int) -> set[str]:
    """The local addresses of a process's open connections to a port."""
    lines = run("ss", "-Htnp", "state", "established", "dport", f":{port}").splitlines()
    return {line.split()[2] for line in lines if f"pid={pid}," in line}


class Process:
    """`said` files the rest of each line of its output under the line's first word."""

    started: ClassVar[list["Process"]] = []

    def __init__(self, name: str, *argv: str, settings: Mapping[str, str] = {}) -> None:
        self.name = name
        self.lines: list[str] = []
        self.said: dict[str, list[str]] = defaultdict(list)
        with open(f"{name}.log", "a") as log:
            self.child = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env={**os.environ, **settings},
                start_new_session=True,
            )
        self.listener = threading.Thread(target=self.listen, daemon=True)
        self.listener.start()
        Process.started.append(self)

    def listen(self) -> None:
        for line in self.child.stdout or ():
            self.lines.append(line.strip())
            word, _, rest = line.strip().partition(" ")
            self.said[word].append(rest)

    def tell(self, line: str) -> None:
        print(line, file=self.child.stdin, flush=True)

    def log(self) -> str:
        return Path(f"{self.name}.log").read_text()

    def check(self) -> None:
        assert self.child.poll() is None, f"{self.name} has ended: {self.log()[-2000:]}"
        assert not self.said["failed"], f"{self.name} has failed: {self.said['failed'][:3]}"

    def await_word(self, word: str, times: int = 1) -> None:
        def has_said() -> bool:
            self.check()
            return len(self.said[word]) >= times

        until(f"{self.name} says {word!r} {times} times", has_said)

    def finish(self) -> None:
        """Ends its input, and expects success."""
        assert self.child.stdin
        self.child.stdin.close()
        assert self.child.wait(PATIENCE) == 0, self.log()[-2000:]
        self.listener.join()

    def kill(self) -> None:
        """Kills what it has started too."""
        Process.started.remove(self)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()
