"""Differential fuzzing against the references: `python tests/fuzz.py [cases] [first seed]`.

Each case has its own seed, which picks the operator, target, algorithm, threads, shapes, strides and values.
"""

import math
import random
import sys

import cases
import torch
from random_glue import check_random_glue
from random_programs import check_random_program
from support import TARGETS, ops
from torch.utils._pytree import tree_leaves, tree_map_only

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
    window, row, unit = [[1, 1], [1, 1], [1, 1], 1], torch.ones(4), torch.tensor([1.0, 0.0])
    transposed, matrix = [row, [2], [1], [1], 1, [1]], torch.ones(4, 5)
    return [
        (ops.packed_conv2d, [x, w, row, *window]),
        (ops.conv3d, [x[:, :, None], w[:, :, None], row, [1], [1], [1], 1]),
        (ops.conv_transpose1d, [x[:, :, 0], w[:, :, 0], *transposed]),
        (ops.conv_transpose2d, [x, w, *transposed]),
        (ops.conv_transpose3d, [x[:, :, None], w[:, :, None], row, [2], [0], [1], 1, [1]]),
        (ops.linear, [x, matrix, row]),
        (ops.fused_linear, [x[0], matrix, row, torch.ones(4, 5, 4), "relu"]),
        (ops.fused_elementwise, [(x, x), None, torch.ones(8), torch.ones(8), None, "relu", 0, 0, unit]),
        (ops.layer_norm, [x, [5], matrix[0], matrix[0]]),
        (ops.rms_norm, [x, [5], matrix[0]]),
        (ops.group_norm, [x, 2, row, row]),
        (ops.softmax, [x, 1]),
        (ops.scaled_dot_product_attention, [x, x, x, x]),
        (ops.interpolate, [x, [7, 3], None, "linear"]),
        (ops.recurrence, [(torch.ones(2, 3, 9),), (a[:1],), (torch.ones(9, 3),), (torch.ones(9),), False]),
        (ops.max_pool2x2, [x, [1, 1]]),
        (ops.global_avg_pool2d, [x.byte(), unit]),
        (ops.bmm, [a, a]),
        (ops.baddbmm_, [a.clone(), a, a]),
        (ops.packed_qconv, [x.byte(), one, zero, w.char(), one, zero, row, one, zero, *window]),
        (ops.quantized_conv2d, [x.byte(), unit, w.char(), row, row, *window, unit]),
        (ops.quantized_linear, [x[0].byte(), unit, matrix.char(), row, row, unit]),
        (ops.check_sizes, [x, [1, -1, 5, 5], [0], "these sizes"]),
        (ops.check_dtype, [x, [6], "x"]),
        (ops.check_layout, [x, [0, 1, 2, 3], "x"]),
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
            shape = [
                rng.choice([size, size, 0, 1, 3])
                for size in [*value.shape, 2][: value.dim() + rng.choice([-1, 0, 0, 0, 1])]
            ]
            return torch.randint(-2, 4, shape).to(rng.choice([value.dtype] * 8 + DTYPES))
        if isinstance(value, tuple):
            return tuple(rng.choice([tensor, spoilt(tensor)]) for tensor in value[: rng.choice([1, 2, 2, 2])])
        if isinstance(value, str):
            return rng.choice([value, ""])
        if isinstance(value, list):
            return [rng.choice(WILD_NUMBERS) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 4]))]
        return value if value is None or isinstance(value, bool) else rng.choice(WILD_NUMBERS)

    operator, arguments = rng.choice(valid_calls())
    arguments = [spoilt(value) if rng.random() < 0.25 else value for value in arguments]
    try:
        planned = operator(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments))
        if sum(map(math.prod, sizes(planned))) <= LARGEST_RUN:
            assert sizes(operator(*arguments)) == sizes(planned)
    except (RuntimeError, IndexError) as error:
        names = operator.__name__, operator.__name__.removeprefix("packed_"), "torch_ext"
        assert str(error).partition(": ")[0] in names, error


def sizes(result):
    return [each.shape for each in tree_leaves(result) if each is not None]


def program(rng):
    """A fused stage gives the bits of its operators only where the plan picks their algorithms."""
    native.force_algorithm("")
    rng.choice([check_random_program, check_random_glue])(rng)


CASES = [*cases.ALL, program, *[wild_arguments] * 6]


def run_case(seed):
    rng = random.Random(seed)
    torch.default_generator.manual_seed(seed)
    native.force_target(rng.choice(TARGETS))
    native.force_algorithm(rng.choice([*native.algorithms(), *[""] * 6]))
    if seed % 100 == 0:
        torch.set_num_threads(rng.choice([1, 1, 1, 2]))
    try:
        rng.choice(CASES)(rng)
    except Exception as error:
        raise AssertionError(f"the case with seed {seed} failed") from error


if __name__ == "__main__":
    count, first = (int(value) for value in [*sys.argv[1:], *["1000000", "0"][len(sys.argv) - 1 :]])
    for seed in range(first, first + count):
        run_case(seed)
        if (seed + 1) % 10_000 == 0:
            print(f"{seed + 1 - first} of {count} cases passed", flush=True)
