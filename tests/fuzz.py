"""Differential fuzzing against the references: `python tests/fuzz.py [cases] [first seed]`.

Each case has its own seed, which picks the operator, target, algorithm, threads, shapes, strides and values.
"""

import random
import sys

import cases
import torch
from support import TARGETS, ops
from torch.utils._pytree import tree_map_only

from torch_ext._library import native

WILD_NUMBERS = [-(2**63), -1, 0, 0, 1, 1, 1, 1, 2, 3, 2**31 - 1, 2**31, 2**62, 2**63 - 1]
DTYPES = [torch.float32, torch.float64, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.bool]
LARGEST_RUN = 1 << 20  # elements; a valid call with a larger result is only planned, on the Meta device


def valid_calls():
    x, w, zero, one, a = (
        torch.ones(1, 4, 5, 5),
        torch.ones(4, 4, 3, 3),
        torch.tensor(0),
        torch.tensor(1.0),
        torch.ones(2, 3, 3),
    )
    window = [[1, 1], [1, 1], [1, 1], 1]
    return [
        (ops.conv2d, [x, w, torch.ones(4), *window]),
        (ops.fused_conv2d, [x, w, torch.ones(4), x, *window]),
        (ops.fused_conv2d_pair, [x, w, torch.ones(4), *window, "relu", 0, 0, w[:, :1], torch.ones(4), *window[:3], 4]),
        (ops.fused_conv2d_concat, [(x, x), (w, w), (torch.ones(4),) * 2, [1] * 18]),
        (ops.interleave_channels, [x, x]),
        (ops.fused_conv_transpose2d, [x, w, torch.ones(4), [2, 2], [1, 1], [1, 1]]),
        (ops.max_pool2d, [x, [2, 2], *window[:3]]),
        (ops.avg_pool2d, [x, [2, 2], *window[:2]]),
        (ops.baddbmm, [a, a, a]),
        (ops.conv_int8, [x.byte(), w.char(), zero, zero, *window]),
        (ops.zero_point_compensation, [w.char(), zero, [5, 5], *window]),
        (ops.qconv, [x.byte(), one, zero, w.char(), one, zero, torch.ones(4), one, zero, *window]),
        (ops.three_body_forces, [torch.ones(2), torch.tensor([0, 1, 2]), torch.tensor([1, 0])]),
    ]


def wild_arguments(rng):
    """A valid call with some arguments spoilt: it works, or its error names the operator."""

    def spoilt(value):
        if isinstance(value, torch.Tensor):
            sizes = [
                rng.choice([size, size, 0, 1, 3])
                for size in [*value.shape, 2][: value.dim() + rng.choice([-1, 0, 0, 0, 1])]
            ]
            return torch.randint(-2, 4, sizes).to(rng.choice([value.dtype] * 8 + DTYPES))
        if isinstance(value, tuple):
            return tuple(rng.choice([tensor, spoilt(tensor)]) for tensor in value[: rng.choice([1, 2, 2, 2])])
        if isinstance(value, str):
            return rng.choice([value, ""])
        if isinstance(value, list):
            return [rng.choice(WILD_NUMBERS) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 4]))]
        return rng.choice(WILD_NUMBERS)

    operator, arguments = rng.choice(valid_calls())
    arguments = [spoilt(value) if rng.random() < 0.25 else value for value in arguments]
    try:
        planned = operator(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments))
        if planned.numel() <= LARGEST_RUN:
            assert operator(*arguments).shape == planned.shape
    except RuntimeError as error:
        assert str(error).startswith(f"{operator.__name__}: "), error


def run_case(seed):
    rng = random.Random(seed)
    torch.default_generator.manual_seed(seed)
    native.force_target(rng.choice(TARGETS))
    native.force_algorithm(rng.choice([*native.algorithms(), *[""] * 6]))
    if seed % 100 == 0:
        torch.set_num_threads(rng.choice([1, 1, 1, 2]))
    try:
        rng.choice([*cases.ALL, wild_arguments, wild_arguments, wild_arguments])(rng)
    except Exception as error:
        raise AssertionError(f"the case with seed {seed} failed") from error


if __name__ == "__main__":
    count, first = (int(value) for value in [*sys.argv[1:], *["1000000", "0"][len(sys.argv) - 1 :]])
    for seed in range(first, first + count):
        run_case(seed)
        if (seed + 1) % 10_000 == 0:
            print(f"{seed + 1 - first} of {count} cases passed", flush=True)
