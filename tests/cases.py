"""One random, checked call of each operator. Property tests, the guard-page tests and the fuzzer all draw from here.

Each takes a `random.Random`, and `place`, which puts a tensor's values where the operator will read them.
"""

import layer_cases
import torch
import torch.nn.functional as F
from support import (
    TOLERANCE,
    assert_same,
    assert_sum_near,
    ops,
    random_bytes,
    random_conv,
    reference_conv,
    reference_conv_int8,
    reference_three_body,
    scrambled,
    sprinkle,
    unit_filter,
)

FLOATS = [torch.float32, torch.float32, torch.float64]
BYTES = [torch.uint8, torch.int8]
ACTIVATIONS = {
    ("none", 0.0, 0.0): lambda y: y,
    ("relu", 0.0, 0.0): F.relu,
    ("clamp", -0.5, 6.0): lambda y: y.clamp(-0.5, 6),
    ("leaky_relu", 0.1, 0.0): lambda y: F.leaky_relu(y, 0.1),
    ("hardsigmoid", 0.0, 0.0): F.hardsigmoid,
    ("hardswish", 0.0, 0.0): F.hardswish,
    ("sigmoid", 0.0, 0.0): torch.sigmoid,
    ("silu", 0.0, 0.0): F.silu,
    ("gelu", 0.0, 0.0): F.gelu,
    ("gelu_tanh", 0.0, 0.0): lambda y: F.gelu(y, approximate="tanh"),
    ("quick_gelu", 1.702, 0.0): lambda y: y * torch.sigmoid(1.702 * y),
    ("tanh", 0.0, 0.0): torch.tanh,
    ("mish", 0.0, 0.0): F.mish,
    ("elu", 0.5, 0.0): lambda y: F.elu(y, 0.5),
}


def conv2d(rng, place=scrambled, **shape):
    case, dtype = random_conv(rng, symmetric=True, **shape), rng.choice(FLOATS)
    x, w = sprinkle(rng, torch.randn(case.input, dtype=dtype)), unit_filter(case.weight, dtype)
    bias = rng.choice([None, place(rng, torch.randn(len(w), dtype=dtype))])
    operator = rng.choice([ops.conv2d, ops.packed_conv2d])
    y = operator(place(rng, x), place(rng, w), bias, case.stride, case.padding[:2], case.dilation, case.groups)
    assert_sum_near(y, reference_conv(x, w, bias, *case.window))


def fused_conv2d(rng, place=scrambled, **shape):
    case, (activation, function) = random_conv(rng, **shape), rng.choice(list(ACTIVATIONS.items()))
    x, w, bias = torch.randn(case.input), unit_filter(case.weight), torch.randn(case.weight[0])
    if rng.random() < 0.1:
        x.view(-1)[rng.randrange(x.numel())] = float("nan")
    expected = reference_conv(x, w, bias, *case.window)
    residual = rng.choice([None, place(rng, torch.randn(expected.shape))])
    y = ops.fused_conv2d(place(rng, x), place(rng, w), place(rng, bias), residual, *case.window, *activation)
    assert_sum_near(y, function(expected if residual is None else expected + residual))


def random_window(rng, sizes, largest_taps):
    """A filter's size, and the strides, paddings and dilations of one that fits an image."""
    taps, dilation = [rng.randint(1, largest_taps)] * 2, [rng.choice([1, 1, 1, 2, 3]) for _ in range(2)]
    begins = [rng.choice([k // 2, k // 2, rng.randint(0, k + 2)]) for k in taps]
    ends = [
        max(rng.randint(0, k), d * (k - 1) + 1 - n - b)
        for k, d, n, b in zip(taps, dilation, sizes, begins, strict=True)
    ]
    return taps, [[rng.choice([1, 1, 2, 2, 5]) for _ in range(2)], begins + ends, dilation]


def sparse_conv2d(rng, place=scrambled):
    """Input that is mostly zeros, as after a ReLU, with enough channels for them to be skipped."""
    groups, (activation, function) = rng.choice([1, 1, 1, 2]), rng.choice(list(ACTIVATIONS.items()))
    x = torch.randn(
        rng.randint(1, 2), groups * rng.choice([32, 64, rng.randint(11, 300)]), rng.randint(3, 9), rng.randint(3, 9)
    )
    x = sprinkle(rng, x * (torch.rand(x.shape) < rng.choice([0, 0.1, 0.3, 0.6]))).nan_to_num(float("nan"), 1, -1)
    taps, window = random_window(rng, x.shape[2:], rng.choice([1, 1, 3]))
    w = unit_filter((groups * rng.choice([64, 128, rng.randint(30, 200)]), x.size(1) // groups, *taps))
    bias = torch.randn(len(w))
    expected = reference_conv(x, w, bias, *window, groups)
    if rng.random() < 0.3:
        return assert_sum_near(ops.packed_conv2d(place(rng, x), w, bias, *window, groups), expected)
    residual = rng.choice([None, place(rng, torch.randn(expected.shape))])
    y = ops.fused_conv2d(place(rng, x), w, place(rng, bias), residual, *window, groups, *activation)
    return assert_sum_near(y, function(expected if residual is None else expected + residual))


def conv2d_pair(rng, place=scrambled):
    size = rng.choice([1, 1, 1, 2, 4, 8])
    channels, longest = size * rng.randint(1, 100 // size), rng.choice([9, 16, 50])
    x = torch.randn(rng.choice([1, 1, 2]), rng.randint(1, 12), rng.randint(1, longest), rng.randint(1, longest))
    if rng.random() < 0.1:
        x.view(-1)[rng.randrange(x.numel())] = float("nan")
    expected, arguments = x, []
    for inputs, groups, largest_taps in [(x.size(1), 1, rng.choice([1, 1, 3])), (size, channels // size, 5)]:
        taps, window = random_window(rng, expected.shape[2:], largest_taps)
        w, bias = unit_filter((channels, inputs, *taps)), rng.choice([None, place(rng, torch.randn(channels))])
        activation, function = rng.choice(list(ACTIVATIONS.items()))
        expected = function(reference_conv(expected, w, bias, *window, groups))
        arguments += [place(rng, w), bias, *window, groups, *activation]
    assert_sum_near(ops.fused_conv2d_pair(place(rng, x), *arguments), expected)


def conv2d_concat(rng, place=scrambled):
    batch, height, width = rng.randint(1, 2), rng.randint(1, 14), rng.randint(1, 14)
    (activation, function), operands, windows, results = rng.choice(list(ACTIVATIONS.items())), [], [], []
    for _ in range(rng.randint(1, 3)):
        taps, groups = rng.choice([1, 3, 5]), rng.choice([1, 1, 1, 2, 19])
        inputs, outputs = (1 if groups == 19 else rng.randint(1, 40) for _ in range(2))
        x, w = torch.randn(batch, groups * inputs, height, width), unit_filter((groups * outputs, inputs, taps, taps))
        bias = torch.randn(len(w))
        operands.append([place(rng, tensor) for tensor in (x, w, bias)])
        windows += [1, 1, *[taps // 2] * 4, 1, 1, groups]
        results.append(reference_conv(x, w, bias, 1, [taps // 2], 1, groups))
    y = ops.fused_conv2d_concat(*zip(*operands, strict=True), windows, *activation)
    assert_sum_near(y, function(torch.cat(results, 1)))


def interleave(rng, place=scrambled):
    x = torch.randn(rng.randint(1, 3), 2 * rng.randint(1, 70), rng.randint(1, 9), rng.randint(1, 9))
    halves = [rng.choice([half, place(rng, half)]) for half in place(rng, x).chunk(2, 1)]
    assert_same(ops.interleave_channels(*halves), F.channel_shuffle(x, 2))


def conv_transpose2d(rng, place=scrambled):
    stride = [rng.randint(1, 3) for _ in range(2)]
    taps = [s + rng.randrange(4) for s in stride]
    padding, extra = [rng.randint(0, (k - 1) // 2) for k in taps], [rng.randrange(s) for s in stride]
    x = torch.randn(rng.randint(1, 2), rng.randint(1, 40), rng.randint(1, 12), rng.randint(1, 12))
    w = torch.randn(x.size(1), rng.randint(1, 40), *taps) / x.size(1) ** 0.5
    bias = torch.randn(w.size(1))
    y = ops.fused_conv_transpose2d(place(rng, x), place(rng, w), bias, stride, padding, extra)
    assert_sum_near(y, F.conv_transpose2d(x.double(), w.double(), bias.double(), stride, padding, extra))


def linear(rng, place=scrambled):
    x = torch.randn(*[rng.randint(1, 9) for _ in range(rng.randrange(3))], rng.choice([1, 7, 64, 300]))
    x *= torch.rand(x.shape) < rng.choice([0.2, 1])
    w = unit_filter((rng.randint(1, 90), x.size(-1)))
    bias, residual = torch.randn(len(w)), torch.randn(*x.shape[:-1], len(w))
    y = ops.fused_linear(place(rng, x), place(rng, w), bias, place(rng, residual), "gelu")
    assert_sum_near(y, F.gelu(F.linear(x.double(), w.double(), bias.double()) + residual))


def int8_operands(rng, **shape):
    case = random_conv(rng, **{"dims": rng.choice([1, 2, 2, 2, 3]), **shape})
    x, w = random_bytes(case.input, rng.choice(BYTES)), random_bytes(case.weight, rng.choice(BYTES))
    zx = random_bytes(rng.choice([(), (1,), (x.size(1),)]), x.dtype).to(rng.choice([x.dtype, torch.int32, torch.int64]))
    symmetric = None if w.dtype == torch.int8 else torch.tensor(128)
    zw = rng.choice([symmetric, symmetric, random_bytes(rng.choice([(), (len(w),)]), w.dtype)])
    return case, x, w, zx, zw


def conv_int8(rng, place=scrambled, **shape):
    case, x, w, zx, zw = int8_operands(rng, **shape)
    y = ops.conv_int8(place(rng, x), place(rng, w), place(rng, zx), zw, *case.window)
    assert_same(y, reference_conv_int8(x, w, zx, zw, *case.window))


def compensation(rng, place=scrambled):
    case, x, w, zx, zw = int8_operands(rng)
    arguments = (place(rng, w), zx, case.input[2:], *case.window)
    term = ops.zero_point_compensation(*arguments, weight_zero_point=zw)
    raw = reference_conv_int8(x, w, 0 * zx, zw, *case.window)
    assert_same(raw + term, reference_conv_int8(x, w, zx, zw, *case.window))
    one_window = torch.zeros(1, x.size(1), *w.shape[2:])
    all_taps = -reference_conv_int8(one_window, w, zx, zw, 1, [0], 1, case.groups)[0]
    assert_same(term, ops.zero_point_compensation(*arguments, weight_zero_point=zw, padding_only=True) - all_taps)


def qconv(rng, place=scrambled, **shape):
    """Against the definition, step by step in float32, which also makes it the same on every target."""
    case, x, w, zx, zw = int8_operands(rng, **shape)
    per_channel = (-1, *[1] * (x.dim() - 2))
    sx, sw = torch.rand(()) + 0.1, torch.rand(rng.choice([1, len(w)])) + 0.1
    sy = rng.choice([None, torch.tensor(30.0 * w[0].numel() ** 0.5)])
    dtype = None if sy is None else rng.choice(BYTES)
    zy = None if sy is None else random_bytes((), dtype)
    bias = rng.choice([None, torch.randn(len(w)) * 500, torch.randint(-9999, 9999, (len(w),), dtype=torch.int32)])
    operator = rng.choice([ops.qconv, ops.packed_qconv])
    y = operator(
        place(rng, x), sx, zx, place(rng, w), place(rng, sw), zw, bias, sy, zy, *case.window, output_dtype=dtype
    )

    sums, divisor = reference_conv_int8(x, w, zx, zw, *case.window), torch.tensor([1.0]) if sy is None else sy.view(1)
    if bias is not None and not bias.is_floating_point():
        sums, bias = sums + bias.view(per_channel), None
    expected = sums.float() * (sx * sw / divisor.expand_as(sw).contiguous()).view(per_channel)
    if bias is not None:
        expected += (bias / divisor.expand_as(bias).contiguous()).view(per_channel)
    if sy is not None:
        expected = (expected.round() + zy).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)
    assert_same(y, expected)


def pair(scale, zero_point):
    return torch.tensor([scale, zero_point], dtype=torch.float32)


def assert_quantized_near(y, real, scale, zero_point):
    assert y.dtype == torch.uint8
    assert (y - (real / scale + zero_point).clamp(0, 255)).abs().max() <= 0.501


def quantized_conv2d(rng, place=scrambled, **shape):
    case, (activation, function) = random_conv(rng, **shape), rng.choice(list(ACTIVATIONS.items()))
    x, w = random_bytes(case.input, torch.uint8), random_bytes(case.weight, torch.int8)
    scale, bias = (torch.rand(len(w)) + 0.5) / (5000 * w[0].numel() ** 0.5), torch.randn(len(w))
    real = reference_conv_int8(x, w, torch.tensor(99), None, *case.window) * scale.double().view(-1, 1, 1) + bias.view(
        -1, 1, 1
    )
    residual = rng.choice([None, place(rng, random_bytes(real.shape, torch.uint8))])
    real = function(real if residual is None else real + (residual.double() - 7) * 0.01)
    operands = place(rng, x), pair(2, 99), place(rng, w), scale / 2, bias
    added = () if residual is None else (residual, pair(0.01, 7))
    y = ops.quantized_conv2d(*operands, *case.window, pair(0.03, 50), *activation, *added)
    assert_quantized_near(y, real, 0.03, 50)


def quantized_linear(rng, place=scrambled):
    activation, function = rng.choice(list(ACTIVATIONS.items()))
    x = random_bytes([*(rng.randint(1, 9) for _ in range(rng.randrange(3))), rng.choice([1, 7, 64, 300])], torch.uint8)
    w = random_bytes((rng.randint(1, 90), x.size(-1)), torch.int8)
    scale, bias = (torch.rand(len(w)) + 0.5) / (5000 * w.size(1) ** 0.5), torch.randn(len(w))
    real = function(F.linear(x.double() - 99, w.double()) * scale + bias)
    operands = place(rng, x), pair(2, 99), place(rng, w), place(rng, scale / 2), place(rng, bias)
    assert_sum_near(ops.quantized_linear(*operands, None, *activation), real)
    assert_quantized_near(ops.quantized_linear(*operands, pair(0.03, 50), *activation), real, 0.03, 50)


def elementwise(rng, place=scrambled):
    quantized, (activation, function) = rng.random() < 0.5, rng.choice(list(ACTIVATIONS.items()))
    batch, height, width = rng.randint(1, 3), rng.randint(1, 9), rng.randint(1, 9)

    def operand(channels, as_bytes):
        size = (batch, channels, height, width)
        stored = random_bytes(size, torch.uint8) if as_bytes else torch.randn(size)
        return place(rng, stored), (stored.double() - 100) * 0.02 if as_bytes else stored.double()

    inputs = [operand(rng.randint(1, 70), quantized and rng.random() < 0.7) for _ in range(rng.choice([1, 1, 2, 3]))]
    real = torch.cat([value for _, value in inputs], 1)
    channels = real.size(1)
    scale = rng.choice([None, torch.randn(channels), torch.randn(batch, channels, 1, 1)])
    shift = rng.choice([None, None, torch.randn(channels)])
    residual, added = rng.choice([(None, 0), operand(channels, quantized)])
    real = real * (1 if scale is None else scale.view(-1, channels, 1, 1)) + (
        0 if shift is None else shift.view(-1, 1, 1)
    )
    stored = [tensor for tensor, _ in inputs]
    count = sum(tensor is not None and tensor.dtype == torch.uint8 for tensor in [*stored, residual])
    output = pair(0.03, 50) if quantized else None
    y = ops.fused_elementwise(stored, [pair(0.02, 100)] * count, scale, shift, residual, *activation, output)
    if quantized:
        assert_quantized_near(y, function(real + added), 0.03, 50)
    else:
        assert_sum_near(y, function(real + added))


def random_pooling(rng, dilated):
    common = rng.choice([(2, 2), (2, 2), (3, 2), None, None])
    taps, stride = zip(*[common or (rng.randint(1, 5), rng.randint(1, 4)) for _ in range(2)], strict=True)
    dilation = [rng.choice([1, 1, 1, 2, 3]) if dilated else 1 for _ in range(2)]
    padding = [rng.randint(0, k // 2) for k in taps]
    longest = [12, rng.choice([12, 40, 150])]
    sizes = [max(rng.randint(1, n), d * (k - 1) + 1) for n, k, d in zip(longest, taps, dilation, strict=True)]
    return (rng.randint(1, 2), rng.choice([1, 3, 16, rng.randint(1, 80)]), *sizes), taps, stride, padding, dilation


def max_pool(rng, place=scrambled):
    shape, *window = random_pooling(rng, dilated=True)
    dtype, ceil_mode = rng.choice(FLOATS + BYTES), rng.random() < 0.5
    x = sprinkle(rng, torch.randn(shape, dtype=dtype) - 1) if dtype.is_floating_point else random_bytes(shape, dtype)
    expected = F.max_pool2d(x.double(), *window, ceil_mode)
    if not dtype.is_floating_point:
        expected = expected.clamp(min=torch.iinfo(dtype).min)
    assert_same(ops.max_pool2d(place(rng, x), *window, ceil_mode), expected.to(dtype))
    padding = rng.randint(int(min(shape[2:]) < 2), 1)
    expected = F.max_pool2d(x.double(), 2, 2, padding, 1, ceil_mode).to(dtype)
    assert_same(ops.max_pool2x2(place(rng, x), padding, ceil_mode), expected)


def average_pool(rng, place=scrambled):
    shape, *window, _ = random_pooling(rng, dilated=False)
    window += [rng.random() < 0.5, rng.random() < 0.5]
    x, q = torch.randn(shape), random_bytes(shape, torch.uint8)
    assert_sum_near(ops.avg_pool2d(place(rng, x), *window), F.avg_pool2d(x.double(), *window))
    assert_quantized_near(
        ops.avg_pool2d(place(rng, q), *window, pair(0.5, 77)), F.avg_pool2d(q.double() - 77, *window), 1, 77
    )
    assert_sum_near(ops.global_avg_pool2d(place(rng, x)), x.double().mean((2, 3), keepdim=True))
    assert_sum_near(ops.global_avg_pool2d(place(rng, q), pair(0.5, 9)), (q.double() - 9).mean((2, 3), keepdim=True) / 2)


def matmul(rng, place=scrambled):
    dtype, batch = rng.choice(FLOATS), rng.choice([1, 2, 3, 37])
    largest = 300 if batch < 4 and rng.random() < 0.2 else 40
    n, m, p = (rng.choice([rng.randint(1, 8), rng.randint(1, largest), 16]) for _ in range(3))
    a, b = sprinkle(rng, torch.randn(batch, n, m, dtype=dtype)), torch.randn(batch, m, p, dtype=dtype) / m**0.5
    c, beta, alpha = torch.randn(batch, n, p, dtype=dtype), rng.choice([0, 1, -0.5]), rng.choice([1, 1, 2.5])
    product = a.double() @ b.double()
    a, b = place(rng, a), place(rng, b)
    assert_sum_near(ops.bmm(a, b), product)
    added = rng.choice([ops.baddbmm, ops.baddbmm_])(place(rng, c.clone()), a, b, beta=beta, alpha=alpha)
    assert_sum_near(added, beta * c.double() + alpha * product)


def three_body(rng, place=scrambled):
    dtype, index, points = rng.choice(FLOATS), rng.choice([torch.int32, torch.int64]), rng.randint(1, 12)
    x = torch.randn(points, dtype=dtype)
    row_ptr = torch.tensor([0] + [rng.choice([0, 1, 16, rng.randrange(40)]) for _ in range(points)]).cumsum(0)
    neighbors = torch.randint(points, (int(row_ptr[-1]),), dtype=index)
    forces = ops.three_body_forces(place(rng, x), place(rng, row_ptr.to(index)), place(rng, neighbors))
    expected = reference_three_body(x, row_ptr, neighbors)
    assert (forces - expected).abs().max() <= 5 * TOLERANCE[dtype] * max(expected.abs().max(), 10)


CONVOLUTIONS = [conv2d, fused_conv2d, conv_int8, qconv, quantized_conv2d]
ALL = [
    *(*CONVOLUTIONS, sparse_conv2d, conv2d_pair, conv2d_concat, conv_transpose2d, linear, compensation),
    *(quantized_linear, elementwise, interleave, max_pool, average_pool, matmul, three_body),
    *layer_cases.ALL,
]
