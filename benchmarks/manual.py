"""Writes docs/performance_tables.md and the README's chart from the benchmarks' JSON: `python -m benchmarks.manual`.

A table stands between `<!-- name -->` and `<!-- end -->`. One whose `build/benchmarks/<name>.json` is missing is kept.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.report import RESULTS, chart

DOCS = Path("docs")
CLEAR_LOSS = 0.9  # one run moves by as much
MOST_LOSSES = 12


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> list[str]:
    names = list(header)
    return [f"| {' | '.join(cells)} |" for cells in (names, ["---"] * len(names), *rows)]


def _machine(record: dict[str, Any]) -> str:
    limits = record.get("limits")
    more = f"; FMA peak {limits['float32'] / 1e9:.0f} GFLOP/s, {limits['bandwidth'] / 1e9:.0f} GB/s" if limits else ""
    return f"{record['machine']}{more}."


def _load(name: str) -> dict[str, Any] | None:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def _share(rows: list[dict[str, Any]]) -> str:
    """The bandwidth says little here, since most rows fit a cache."""
    shares = [row["share"]["FMA peak"] for row in rows if "FMA peak" in row["share"]]
    return f"{min(shares) * 100:.0f}–{max(shares):.0%}" if shares else ""


def _losses(record: dict[str, Any]) -> list[str]:
    losses = [row for row in record["rows"] if row["ratio"] < CLEAR_LOSS and "a copy" not in row["peers"]]
    losses.sort(key=lambda row: row["ratio"])
    worst = [(row["group"], row["name"], f"{row['ratio']:.2f}") for row in losses[:MOST_LOSSES]]
    count = f"A peer clearly wins {len(losses)} of {len(record['rows'])} rows."
    return ["", f"{count} The worst:", "", *_table(["Group", "Row", "Figure"], worst)] if losses else ["", count]


def operators(record: dict[str, Any]) -> list[str]:
    groups = [
        (
            group["group"],
            f"{group['ratio']:.2f}",
            f"{group['worst']:.2f}",
            _share([row for row in record["rows"] if row["group"] == group["group"]]),
        )
        for group in record["groups"]
    ]
    return [*_table(["Group", "Figure", "Worst row", "Share of FMA peak"], groups), *_losses(record)]


def libraries(record: dict[str, Any]) -> list[str]:
    rows = [(row["name"], *row["peers"], f"{row['ratio']:.2f}", row["note"]) for row in record["rows"]]
    return _table(["Call", "Against", "Figure", "Notes"], rows)


def measures(record: dict[str, Any]) -> list[str]:
    return _table(["Measure", "Result"], record["rows"])


def networks(record: dict[str, Any]) -> list[str]:
    kinds: dict[str, dict[str, dict[Any, float]]] = {}
    for row in record["rows"]:
        _, precision, kind = row["group"].split(" ", 2)
        figures = kinds.setdefault(kind, {}).setdefault(row["name"], {})
        figures[precision, "peers"] = row["ratio"]
        figures[precision, "own"] = row["beside"].get("our float32", 0) / row["seconds"] or row["seconds"] * 1e3
    columns = [("float32", "peers"), ("int16", "own"), ("int16", "peers"), ("int8", "own"), ("int8", "peers")]
    rows = []
    for kind, members in kinds.items():
        values = {column: [each[column] for each in members.values() if column in each] for column in columns}
        means = (f"{geometric_mean(v):.2f}" if v else "" for v in values.values())
        rows.append([f"**{kind}**", "", *(mean and f"**{mean}**" for mean in means)])
        for name, figures in members.items():
            cells = (f"{figures[c]:.2f}" if c in figures else "" for c in [("float32", "own"), *columns])
            rows.append([name, *cells])
    header = ["Network", "float32, ms", "over peers", "int16 over our float32", "over peers"]
    measured = [
        column
        for column in zip([*header, "int8 over our float32", "over peers"], *rows, strict=True)
        if any(column[1:])
    ]
    first, *others = zip(*measured, strict=True)
    return _table(first, others)


def precisions(record: dict[str, Any]) -> list[str]:
    cells: dict[str, list[str]] = {}
    for row in record["rows"]:
        cells.setdefault(f"{row['engine']}, {row['precision']}", []).append(f"{row['speed']:.2f}; {row['error']:.1e}")
    shutil.copy(RESULTS / "precisions.png", DOCS)
    names = dict.fromkeys(row["network"] for row in record["rows"])
    return _table(["Speed; error", *names], ([name, *figures] for name, figures in cells.items()))


def generation(record: dict[str, Any]) -> list[str]:
    names = ["torch_ext", "CTranslate2", "llama.cpp"]

    def cells(row: dict[str, Any]) -> list[str]:
        figures = [f"{row[x]['prompt'] * 1e3:.0f}; {row[x]['step'] * 1e3:.1f}" if x in row else "" for x in names]
        return [row["model"], row["precision"], row["case"], f"{row['ratio']:.2f}", *figures, f"{row['share']:.0%}"]

    return _table(["Model", "Precision", "Case", "Figure", *names, "Of the bandwidth"], map(cells, record["rows"]))


def encoders(record: dict[str, Any]) -> list[str]:
    rows = [
        (x["name"], x["group"].split()[1], f"{x['seconds'] * 1e3:.1f}", f"{x['ratio']:.2f}", x["note"])
        for x in record["rows"]
    ]
    return _table(["Model", "Precision", "ms", "Figure", "Notes"], rows)


def startup(record: dict[str, Any]) -> list[str]:
    return _table(["Model", "First process", "Later processes", "Memory, first and later", "Weights"], record["rows"])


TABLES = {
    "startup": startup,
    "threads": measures,
    "generation": generation,
    "generation-batches": generation,
    "encoders": encoders,
    "encoders-avx2": encoders,
    "encoders-xeon": encoders,
    "precisions": precisions,
    "networks": networks,
    "operators": operators,
    "sweep": operators,
    "sweep-xeon": operators,
    "libraries": libraries,
    "engine": measures,
    "resources": measures,
    "networks-float32": networks,
    "networks-batch-8": networks,
    "networks-avx2": networks,
    "networks-xeon": networks,
    "networks-xeon-batch-8": networks,
    "operators-avx2": operators,
}


def _draw_chart() -> None:
    """Of the default precision, on whole models."""
    records = [_load(name) for name in ("networks-float32", "encoders-avx2", "generation")]
    if None in records:
        return
    vision, text, tokens = records
    bars = [
        (x["group"].replace("network float32", "networks:"), x["ratio"])
        for x in vision["groups"]
        if "float32" in x["group"]
    ]
    bars += [(x["name"], x["ratio"]) for x in text["rows"] if "float32" in x["group"]]
    chosen = (x for x in tokens["rows"] if x["precision"] == "float32" and x["case"] in ("short", "long"))
    bars += [(f"generate: {x['model']}, {x['case']} prompt", x["ratio"]) for x in chosen]
    chart([{"group": name, "ratio": ratio} for name, ratio in bars], text["machine"], DOCS / "speed.png")


def main() -> None:
    page = DOCS / "performance_tables.md"
    text = page.read_text()
    for name, make in TABLES.items():
        if (record := _load(name)) is not None:
            body = "\n".join([_machine(record), "", *make(record)])
            before, start, rest = text.partition(f"<!-- {name} -->\n")
            text = f"{before}{start}{body}\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text)
    _draw_chart()


if __name__ == "__main__":
    main()
