from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.timing import Contest, Row, check_close
from torch_ext._library import native

POINTS = 1_000_000
PAIR_SAMPLE = 100  # the pair sum is timed on one row in this many, as it would take minutes on all


def factorised(x: torch.Tensor, neighbors: torch.Tensor) -> torch.Tensor:
    """The same formula in tensor operations. Equal rows spare it a segmented sum, which favours it."""
    d = x[: len(neighbors), None] - x[neighbors]
    exp, sin = d.exp(), d.sin()
    total = d.sum(1, keepdim=True)
    forces = torch.zeros_like(x)
    forces[: len(d)] = total[:, 0] * exp.sum(1)
    return forces.index_add_(0, neighbors.flatten(), ((sin - exp) * total - d * sin.sum(1, keepdim=True)).flatten())


def pair_sum(x: torch.Tensor, neighbors: torch.Tensor) -> torch.Tensor:
    d = x[: len(neighbors), None] - x[neighbors]
    fi, fj = d.exp()[:, None, :] * d[:, :, None], d.sin()[:, :, None] * d[:, None, :]
    forces = torch.zeros_like(x)
    forces[: len(d)] = fi.sum((1, 2))
    return forces.index_add_(0, neighbors.flatten(), (fj.sum(2) - (fi + fj).sum(1)).flatten())


def on_generic(call: Callable[[], torch.Tensor]) -> None:
    native.force_target("generic")
    call()
    native.force_target("")


def contest(count: int) -> Contest:
    x = torch.rand(POINTS)
    neighbors = (torch.arange(POINTS)[:, None] + torch.randint(-500, 500, (POINTS, count))) % POINTS
    ours = partial(torch.ops.torch_ext.three_body_forces, x, torch.arange(POINTS + 1) * count, neighbors.flatten())
    sample = neighbors[: POINTS // PAIR_SAMPLE]
    check_close(ours(), factorised(x, neighbors), 1e-4)
    check_close(factorised(x, sample), pair_sum(x, sample), 1e-4)
    beside = {"1% as pairs": partial(pair_sum, x, sample), "1% factorised": partial(factorised, x, sample)}
    beside["our generic target"] = partial(on_generic, ours)
    return Contest(
        {"tensor operations": partial(factorised, x, neighbors)}, ours, bytes=neighbors.nbytes, beside=beside
    )


def rows() -> Iterator[Row]:
    for count in (16, 64):
        yield Row("three-body", f"{count} neighbours", partial(contest, count), 5.0)
