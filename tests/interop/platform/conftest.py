import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from processes import Process


@pytest.fixture(autouse=True)
def directory(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Each test has its own directory, which is kept if it fails, and none of the user's settings."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("GEMINGA_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GEMINGA_CONTEXTS", str(tmp_path / "home/contexts.toml"))
    yield
    for process in Process.started[::-1]:
        process.kill()
    assert [log for log in tmp_path.rglob("*.log") if "panicked" in log.read_text()] == []
