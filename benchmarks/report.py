"""Prints, groups, charts and stores what was measured."""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import machine, set_up

RESULTS = Path("build/benchmarks")
Result = dict[str, Any]
Measures = Iterator[tuple[str, str]]  # what was measured, and its figures in words


def save(path: Path, **record: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").write_text(json.dumps({"machine": machine(), **record}, indent=1))


def run_measures(name: str, measures: list[Callable[[], Measures]]) -> None:
    """Those that the command line names, or else all. Only a whole run is stored."""
    set_up()
    by_name, rows = {each.__name__: each for each in measures}, []
    for chosen in sys.argv[1:] or by_name:
        for row in by_name[chosen]():
            print(": ".join(row), flush=True)
            rows.append(row)
    if not sys.argv[1:]:
        save(RESULTS / name, rows=rows)


def line(result: Result) -> str:
    ours = result["seconds"]
    limits = [f"{share:.0%} of {name}" for name, share in result["share"].items()]
    others = [f"{name} {seconds / ours:.2f}" for name, seconds in {**result["peers"], **result["beside"]}.items()]
    details = "; ".join(filter(None, [", ".join(others), ", ".join(limits), result["note"]]))
    return f"{result['group']:<20} {result['name']:<28} {ours * 1e3:8.3f} ms {result['ratio']:6.2f}x  {details}"


def groups(results: list[Result]) -> list[Result]:
    by_group: dict[str, list[Result]] = {}
    for result in results:
        by_group.setdefault(result["group"], []).append(result)
    return [
        {
            "group": group,
            "ratio": statistics.geometric_mean(row["ratio"] for row in rows),
            "worst": min(row["ratio"] for row in rows),
            "target": rows[0]["target"],
        }
        for group, rows in by_group.items()
    ]


def table(summary: list[Result]) -> str:
    lines = [f"{'group':<38} {'mean':>7} {'worst':>7} {'target':>7}"]
    for row in summary:
        verdict = (
            ""
            if row["target"] is None
            else f"{row['target']:6.2f}x {'met' if row['ratio'] >= row['target'] else 'MISSED'}"
        )
        lines.append(f"{row['group']:<38} {row['ratio']:6.2f}x {row['worst']:6.2f}x {verdict}")
    return "\n".join(lines)


def chart(summary: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.2 + 0.26 * len(summary)), layout="constrained")
    axes = figure.subplots()
    labels = [row["group"].removeprefix("network ") for row in summary]
    bars = axes.barh(
        labels,
        [row["ratio"] for row in summary],
        color=["#d9822b" if "int8" in label else "#2b7bba" for label in labels],
    )
    axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    figure.suptitle(title, fontsize=9)
    axes.set(xlabel="the fastest peer's time over ours", xscale="log" if axes.get_xlim()[1] > 8 else "linear")
    axes.margins(x=0.12, y=0.01)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
