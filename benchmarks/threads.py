"""Projects how a network would scale to 16 threads, from its plan: `python -m benchmarks.threads [network ...]`.

One thread runs the plan that was made for 16, and times each stage. The projection gives each stage's tasks to 16
threads, and follows the order in which stages wait for each other. It leaves out contention for memory.
"""

import math
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import torch_ext
from benchmarks import encoders, models, report
from benchmarks.timing import medians, set_up
from torch_ext._library import native

THREADS = 16
BARRIER_SECONDS = 2e-6  # twice what one costs on two cores
NETWORKS = ("resnet50", "yolo11n", "bert_base", "mobilenet_v2", "resnet50:int16", "bert_base:int16")


def _call(network: str) -> Callable[[], Any]:
    name, _, precision = network.partition(":")
    if name == "bert_base":
        model, x = encoders.Encoder("google-bert/bert-base-uncased").eval(), torch.ones(2, 1, 128, dtype=torch.long)
    else:
        model, x = models.build(name), models.example(name, 1)
    return partial(torch_ext.optimize(model, (x,), precision=precision or "float32"), x)


def _on(threads: int, call: Callable[[], Any]) -> Any:
    torch.set_num_threads(threads)
    return call()


def _stages(call: Callable[[], Any], threads: int) -> list[Any]:
    native.start_timing(alone=True)
    _on(threads, call)
    return native.stop_timing()


def project(call: Callable[[], Any], shows_stages: bool) -> str:
    rounds = [(_stages(call, 1), _stages(call, THREADS)) for _ in range(9)]
    alone = statistics.median(sum(stage.seconds for stage in one) for one, _ in rounds)
    ends, work, barriers, lost = [0.0], 0.0, 0, []
    for index, runs in enumerate(zip(*(many for _, many in rounds), strict=True)):
        stage, seconds = runs[0], statistics.median(run.seconds for run in runs)
        longest = seconds * math.ceil(stage.tasks / THREADS) / stage.tasks
        barriers += (is_barrier := stage.waits_for == index > 0)
        work += seconds
        ends.append(max(ends[-1] + seconds / THREADS, ends[stage.waits_for] + is_barrier * BARRIER_SECONDS + longest))
        lost.append((ends[-1] - ends[-2] - seconds / THREADS, stage.name or stage.kind, stage.algorithm, stage.tasks))
    for idle, name, algorithm, tasks in sorted(lost, reverse=True)[: 12 * shows_stages]:
        print(f"  {name}, {algorithm}: {tasks} tasks, {idle * 1e6:.0f} µs idle")
    two = medians({str(count): partial(_on, count, call) for count in (1, 2)}, 7)
    return (
        f"{alone / ends[-1]:.1f} times one thread: {barriers} barriers, a critical path of {ends[-1] * 1e3:.2f} ms, "
        f"{work / alone:.2f} times the work; measured on two threads, {two['1'] / two['2']:.2f}"
    )


if __name__ == "__main__":
    set_up()
    rows = []
    for name in sys.argv[1:] or NETWORKS:
        rows.append((name, project(_call(name), shows_stages=bool(sys.argv[1:]))))
        print(": ".join(rows[-1]), flush=True)
    if not sys.argv[1:]:
        report.save(report.RESULTS / "threads", rows=rows)
