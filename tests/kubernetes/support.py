"""Where things are, and how to run and await them."""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]

HELM_DIRECTORY = Path(__file__).parents[2] / "deploy/helm"
WORK = Path(os.environ["WORK"])
LOGS = WORK / "logs"


class CommandFailed(Exception):
    pass


def run(*command: object, env: dict[str, str] | None = None, stdin: str = "") -> str:
    """Returns the command's output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, env=os.environ | (env or {}), input=stdin, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise CommandFailed(f"{' '.join(words)}\n{done.stdout}{done.stderr}")
    return done.stdout


def until(what: str, look: Callable[[], T | None], seconds: float = 120) -> T:
    """Returns the first true result. A command that fails counts as not yet."""
    deadline = time.monotonic() + seconds
    failure = None
    while time.monotonic() < deadline:
        try:
            if found := look():
                return found
        except (CommandFailed, OSError) as error:
            failure = error
        time.sleep(0.25)
    raise AssertionError(f"gave up waiting for {what}") from failure


def background(task: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=task, args=arguments, daemon=True)
    thread.start()
    return thread
