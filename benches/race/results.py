"""Every run's figures, kept in one file so that a long race can be run in parts."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Figures = dict[str, float]
PEERS = ("pulsar", "pulsar5", "kafka", "jetstream")


@dataclass
class Target:
    name: str
    figure: float
    least: float = -math.inf
    most: float = math.inf

    def is_met(self) -> bool:
        return self.least <= self.figure <= self.most

    def __str__(self) -> str:
        aim = f"at least {self.least:.3g}" if self.most == math.inf else f"at most {self.most:.3g}"
        return f"{'met   ' if self.is_met() else 'MISSED'} {self.figure:8.2f}  {aim:16} {self.name}"


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs: dict[str, dict[str, list[Figures]]] = json.loads(path.read_text()) if path.exists() else {}

    def replace(self, name: str, system: str, runs: list[Figures]) -> None:
        self.runs.setdefault(name, {})[system] = runs
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.runs, indent=1) + "\n")

    def medians(self, name: str, system: str) -> Figures:
        """Empty if it has not been run."""
        runs = self.runs.get(name, {}).get(system, [])
        return {key: statistics.median(run[key] for run in runs) for key in runs[0]} if runs else {}

    def of_peers(self, name: str, key: str, peers: Sequence[str] = PEERS) -> list[float]:
        return [figures[key] for peer in peers if (figures := self.medians(name, peer))]
