from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.timing import Contest, Row, check_close

# Size, kernel and padding, all at stride 2.
POOLINGS = [
    ((1, 64, 224, 224), 2, 0),
    ((8, 128, 56, 56), 2, 0),
    ((1, 256, 57, 57), 2, 1),
    ((64, 32, 12, 12), 2, 0),
    ((1, 64, 112, 112), 3, 1),
]


def contest(
    size: tuple[int, ...], kernel: int, padding: int, layout: torch.memory_format, dtype: torch.dtype
) -> Contest:
    x = (torch.rand(size) * 255).to(dtype).contiguous(memory_format=layout)
    ours = (
        partial(torch.ops.torch_ext.max_pool2x2, x, padding)
        if kernel == 2
        else partial(torch.ops.torch_ext.max_pool2d, x, kernel, 2, padding)
    )
    check_close(ours(), F.max_pool2d(x.float(), kernel, 2, padding), 0)
    # PyTorch's channels-last uint8 kernel refuses images of more than 127 pixels.
    peer_input = x if dtype.is_floating_point else x.contiguous()
    beside = {"x.sum()": x.sum} if dtype.is_floating_point else {}
    return Contest(
        {"F.max_pool2d": partial(F.max_pool2d, peer_input, kernel, 2, padding)},
        ours,
        bytes=x.nbytes + ours().nbytes,
        beside=beside,
    )


def rows() -> Iterator[Row]:
    for dtype in (torch.float32, torch.uint8):
        for name, layout, target in [
            ("contiguous", torch.contiguous_format, 20),
            ("channels-last", torch.channels_last, 1.5),
        ]:
            group = f"pool {name}" + ("" if dtype.is_floating_point else " uint8")
            for size, kernel, padding in POOLINGS:
                prepare = partial(contest, size, kernel, padding, layout, dtype)
                yield Row(
                    group,
                    f"{kernel}x{kernel} on {'x'.join(map(str, size))}",
                    prepare,
                    target if dtype.is_floating_point else None,
                )
