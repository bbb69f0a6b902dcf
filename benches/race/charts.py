"""Draws the race's medians as SVG bar charts, which suit light and dark pages."""

import math
from collections.abc import Sequence
from pathlib import Path

from results import Results

NAMES = {"geminga": "Geminga", "pulsar": "Pulsar 4", "pulsar5": "Pulsar 5", "kafka": "Kafka", "jetstream": "JetStream"}
THROUGHPUT = ("stream", "small", "unbatched", "topics", "fan-in", "three-copies", "catch-up")
LATENCY = ("latency", "latency-three-copies")
STYLE = (
    "text{font:12px system-ui,sans-serif;fill:#57606a}.title{font-size:15px}.title,.ours{font-weight:600;fill:#1f2328}"
    ".page{fill:#fff}.bar{fill:#afb8c1}.geminga{fill:#0969da}@media(prefers-color-scheme:dark){text{fill:#9198a1}"
    ".title,.ours{fill:#f0f6fc}.page{fill:#0d1117}.bar{fill:#59636e}.geminga{fill:#4493f8}}"
)
PANEL_WIDTH, PANEL_HEIGHT, NAME_WIDTH, BAR_WIDTH, ROW, MARGIN = 270, 142, 66, 120, 20, 16

Panel = tuple[str, dict[str, float]]


def rounded(figure: float) -> str:
    """To three digits, which is more than a run repeats to."""
    digits = 2 - math.floor(math.log10(figure)) if figure > 0 else 0
    return f"{round(figure, digits):,.{max(digits, 0)}f}"


def draw(path: Path, title: str, panels: Sequence[Panel], columns: int) -> None:
    """Each panel has a scale of its own, from zero."""
    width = 2 * MARGIN + columns * PANEL_WIDTH
    height = 3 * MARGIN + math.ceil(len(panels) / columns) * PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">',
        f'<title>{title}</title><style>{STYLE}</style><rect class="page" width="100%" height="100%" rx="6"/>',
        f'<text class="title" x="{MARGIN}" y="{MARGIN + 12}">{title}</text>',
    ]
    for index, (name, figures) in enumerate(panels):
        x, top = MARGIN + index % columns * PANEL_WIDTH, 3 * MARGIN + 10 + index // columns * PANEL_HEIGHT
        parts.append(f'<text class="ours" x="{x}" y="{top}">{name}</text>')
        for row, (system, figure) in enumerate(figures.items(), 1):
            y, length = top + row * ROW, max(1, round(figure / max(figures.values()) * BAR_WIDTH))
            text = '<text class="ours"' if system == "geminga" else "<text"
            parts.append(
                f'{text} x="{x}" y="{y}">{NAMES[system]}</text>'
                f'<rect class="bar {system}" x="{x + NAME_WIDTH}" y="{y - 11}" width="{length}" height="14" rx="2"/>'
                f'{text} x="{x + NAME_WIDTH + length + 6}" y="{y}">{rounded(figure)}</text>'
            )
    path.write_text("\n".join([*parts, "</svg>\n"]))


def draw_all(results: Results, folder: Path) -> None:
    def panels(workloads: Sequence[str], key: str, suffix: str = "") -> list[Panel]:
        medians = {name: {system: results.medians(name, system) for system in NAMES} for name in workloads}
        figures = {name: {system: got[key] for system, got in all.items() if got} for name, all in medians.items()}
        return [(name + suffix, of_systems) for name, of_systems in figures.items() if of_systems]

    latencies = panels(LATENCY, "p50_ms", ", p50") + panels(LATENCY, "p99_ms", ", p99")
    for name, title, chosen, columns in (
        (
            "throughput",
            "Messages a second, each synced before its receipt (more is better)",
            panels(THROUGHPUT, "messages_per_s"),
            3,
        ),
        ("cpu", "Server CPU a message, in µs (less is better)", panels(THROUGHPUT, "server_cpu_us"), 3),
        ("latency", "From send to consumer, in ms (less is better)", latencies, 2),
    ):
        if chosen:
            draw(folder / f"{name}.svg", title, chosen, columns)
