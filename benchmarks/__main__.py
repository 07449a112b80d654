"""Times our operators and networks against their peers: `python -m benchmarks [suite ...] [--filter REGEX]`."""

import argparse
import re
import sys
from functools import partial
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks import (
    encoders,
    float_conv,
    generation,
    half_precision,
    int8_conv,
    libraries,
    matmul,
    networks,
    pooling,
    report,
    row_layers,
    three_body,
)
from benchmarks.timing import OURS, Row, machine, machine_limits, medians, set_up

OPERATOR_SUITES = {
    "conv": float_conv.rows,
    "pool": pooling.rows,
    "bmm": matmul.rows,
    "int8": int8_conv.rows,
    "layers": row_layers.rows,
    "three-body": three_body.rows,
}


def measure(row: Row, rounds: int, limits: dict[str, float]) -> report.Result:
    contest = row.prepare()
    times = medians({**contest.peers, OURS: contest.ours, **contest.beside}, rounds, contest.own_pools)
    rates = {
        "FMA peak": contest.flops / limits["float64" if contest.float64 else "float32"],
        "bandwidth": contest.bytes / limits["bandwidth"],
    }
    return {
        "group": row.group,
        "name": row.name,
        "target": row.target,
        "seconds": times[OURS],
        "ratio": min(times[name] for name in contest.peers) / times[OURS],
        "peers": {name: times[name] for name in contest.peers},
        "beside": {name: times[name] for name in contest.beside},
        "share": {name: seconds / times[OURS] for name, seconds in rates.items() if seconds},
        "note": contest.note,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        help=f"any of {', '.join(OPERATOR_SUITES)} (the default), sweep, networks, half, libraries, encoders or "
        "generation",
    )
    parser.add_argument("--filter", default="", help="keeps the rows whose group and name match this pattern")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--no-inductor", action="store_true", help="leaves out torch.compile, which compiles for minutes"
    )
    parser.add_argument("--output", type=Path, default=report.RESULTS / "results", help="gets .json and .png")
    if sys.argv[1:2] == ["generation"]:  # it has options of its own
        return generation.main(sys.argv[2:])
    options = parser.parse_args()
    suites = {
        **OPERATOR_SUITES,
        "sweep": lambda: [*float_conv.sweep(), *row_layers.sweep()],
        "networks": partial(networks.rows, not options.no_inductor),
        "libraries": libraries.rows,
        "encoders": encoders.rows,
        "half": half_precision.rows,
    }
    if unknown := set(options.suites) - set(suites):
        parser.error(f"no such suite: {', '.join(unknown)}")
    rows = [row for name in options.suites or OPERATOR_SUITES for row in suites[name]()]
    rows = [row for row in rows if re.search(options.filter, f"{row.group} {row.name}")]
    if not rows:
        parser.error(f"no row matches {options.filter!r}")

    set_up()
    torch.set_num_threads(options.threads)
    threadpool_limits(options.threads, user_api="blas")  # NumPy has a pool of its own
    limits = machine_limits()
    print(
        f"{machine()}\nFMA peak {limits['float32'] / 1e9:.0f} GFLOP/s, bandwidth {limits['bandwidth'] / 1e9:.0f} GB/s"
    )
    results = []
    for index, row in enumerate(rows, 1):
        if sys.stderr.isatty():
            print(f"[{index}/{len(rows)}] {row.name}", end="\r", file=sys.stderr)
        results.append(measure(row, options.rounds, limits))
        print(report.line(results[-1]), flush=True)

    summary = report.groups(results)
    print(f"\n{report.table(summary)}")
    report.save(options.output, limits=limits, groups=summary, rows=results)
    report.chart(summary, machine(), options.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
