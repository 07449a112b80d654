import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.timing import Contest, Row, check_close

SMALL = [
    (50000, 3, 3, 3),
    (20000, 4, 4, 4),
    (4096, 8, 8, 8),
    (2048, 16, 16, 16),
    (512, 32, 32, 32),
    (96, 64, 64, 64),
    (256, 1, 64, 128),
]
LARGE = [(12, 197, 64, 197), (12, 197, 197, 64), (8, 512, 512, 512), (1, 1024, 1024, 1024)]


def contest(batch: int, n: int, m: int, p: int, dtype: torch.dtype, transposed: bool) -> Contest:
    a = torch.randn(batch, n, m, dtype=dtype)
    b = torch.randn(batch, p, m, dtype=dtype).mT if transposed else torch.randn(batch, m, p, dtype=dtype)
    ours = partial(torch.ops.torch_ext.bmm, a, b)
    check_close(ours(), a.double() @ b.double())
    peers = {"torch.bmm": partial(torch.bmm, a, b), "NumPy": partial(np.matmul, a.numpy(), b.numpy())}
    traffic = a.nbytes + b.nbytes + ours().nbytes
    return Contest(peers, ours, 2.0 * batch * n * m * p, traffic, dtype == torch.float64, own_pools=True)


def rows() -> Iterator[Row]:
    for (group, sizes, target), dtype in itertools.product(
        [("small", SMALL, 2.0), ("large", LARGE, 1.1)], [torch.float32, torch.float64]
    ):
        for size, transposed in itertools.product(sizes, [False, True]):
            name = "x".join(map(str, size)) + (" b transposed" if transposed else "")
            yield Row(
                f"bmm {group} {str(dtype).removeprefix('torch.')}",
                name,
                partial(contest, *size, dtype, transposed),
                target,
            )
