"""Calls that must be refused, each with a pattern that its message must match."""

import torch
from support import ops

from torch_ext import functional

X, W = torch.zeros(1, 4, 8, 8), torch.zeros(6, 4, 3, 3)
Q, QW, ZERO, ONE = X.byte(), W.char(), torch.tensor(0), torch.tensor(1.0)
A, POINTS, ROWS = torch.zeros(2, 3, 3), torch.zeros(2), torch.tensor([0, 1, 2])

BAD_CALLS = [
    ("conv2d: input must be 4-D", lambda: ops.conv2d(X[0], W)),
    ("conv2d: weight must be 4-D", lambda: ops.conv2d(X, W[0])),
    ("input must have dtype float32 or float64, got float16", lambda: ops.conv2d(X.half(), W.half())),
    ("weight must have dtype float32, got float64", lambda: ops.conv2d(X, W.double())),
    ("weight is on device meta", lambda: ops.conv2d(X, W.to("meta"))),
    ("input has 3 channels", lambda: ops.conv2d(X[:, :3], W)),
    (r"bias must have size \[6\]", lambda: ops.conv2d(X, W, torch.zeros(5))),
    ("stride must be positive", lambda: ops.conv2d(X, W, None, 0)),
    ("stride must hold one value", lambda: ops.conv2d(X, W, None, [1, 1, 1])),
    ("stride must hold one value", lambda: ops.conv2d(X, W, None, [])),
    ("padding must be non-negative", lambda: ops.conv2d(X, W, None, 1, -1)),
    ("padding must hold one value", lambda: ops.conv2d(X, W, None, 1, [1, 1, 1, 1])),
    ("padding must be .* below 2", lambda: ops.conv2d(X, W, None, 1, 2**62)),
    ("dilation must be .* below 2", lambda: ops.conv2d(X, W, None, 1, 0, 2**62)),
    ("output of size .* is too large", lambda: ops.conv2d(X, W, None, 1, 2**30)),
    ("groups must be positive", lambda: ops.conv2d(X, W, None, 1, 0, 1, 0)),
    (r"groups \(4\) must divide", lambda: ops.conv2d(X, W[:, :1], None, 1, 0, 1, 4)),
    ("smaller than the kernel", lambda: ops.conv2d(X[..., :2], W)),
    ("at least one tap", lambda: ops.conv2d(X, W[..., :0])),
    ("padding='same' needs stride 1", lambda: functional.conv2d(X, W, None, 2, "same")),
    ("padding must be 'same', 'valid'", lambda: functional.conv2d(X, W, padding="full")),
    ("conv1d: input must be", lambda: functional.conv1d(X, W)),
    ("padding must be at most half", lambda: ops.max_pool2x2(X, 2)),
    ("kernel_size must be positive", lambda: ops.max_pool2d(X, 0)),
    ("smaller than kernel_size", lambda: ops.max_pool2d(X, 9)),
    ("max_pool2d: input must have dtype", lambda: ops.max_pool2d(X.int(), 2)),
    ("bmm: a must be 3-D", lambda: ops.bmm(A[0], A)),
    ("bmm: b must have size", lambda: ops.bmm(A, A[:1])),
    ("bmm: b must have dtype", lambda: ops.bmm(A, A.double())),
    ("output of size .* is too large", lambda: ops.bmm(ONE.expand(1, 2**30, 1), ONE.expand(1, 1, 2**30))),
    ("c must broadcast", lambda: ops.baddbmm(torch.zeros(2), A, A)),
    ("baddbmm_: c must have size", lambda: ops.baddbmm_(torch.zeros(3), A, A)),
    ("input must have dtype uint8 or int8", lambda: ops.conv_int8(X, QW, ZERO)),
    (r"input_zero_point must lie .* \[0, 255\]", lambda: ops.conv_int8(Q, QW, ZERO - 1)),
    (r"weight_zero_point must lie .* \[-128, 127\]", lambda: ops.conv_int8(Q, QW, ZERO, ZERO + 128)),
    ("input_zero_point must hold one element, or one for each of 4", lambda: ops.conv_int8(Q, QW, ZERO.expand(3))),
    ("input_zero_point must have dtype", lambda: functional.conv_int8(Q, QW, 1.5)),
    ("padding must hold one value", lambda: ops.conv_int8(Q, QW, ZERO, None, 1, [1, 1, 1])),
    ("input_size must hold the 2 spatial sizes", lambda: ops.zero_point_compensation(QW, ZERO, [1, 4, 8, 8])),
    ("input_scale must be positive and finite", lambda: ops.qconv(Q, ONE * 0, ZERO, QW, ONE)),
    ("weight_scale must be positive and finite", lambda: ops.qconv(Q, ONE, ZERO, QW, ONE / 0)),
    (
        "output_scale must be positive and finite",
        lambda: functional.qconv(Q, 1.0, 0, QW, 1.0, output_scale=float("nan")),
    ),
    (
        "output_zero_point must lie",
        lambda: functional.qconv(Q, 1.0, 0, QW, 1.0, output_scale=1.0, output_zero_point=256),
    ),
    ("without output_scale", lambda: ops.qconv(Q, ONE, ZERO, QW, ONE, output_dtype=torch.uint8)),
    (r"neighbors\[1\] is 2, out of range", lambda: ops.three_body_forces(POINTS, ROWS, torch.tensor([0, 2]))),
    (r"neighbors\[0\] is -1, out of range", lambda: ops.three_body_forces(POINTS, ROWS, torch.tensor([-1, 0]).int())),
    ("row_ptr must be monotonic", lambda: ops.three_body_forces(POINTS, torch.tensor([0, 3, 2]), ROWS[:2])),
    ("row_ptr must run from 0", lambda: ops.three_body_forces(POINTS, ROWS, ROWS[:1])),
    (r"row_ptr must have size \[3\]", lambda: ops.three_body_forces(POINTS, ROWS[:2], ROWS[:1])),
]
