"""One random, checked call of each function that takes PyTorch's signature. `cases.py` says how they are used."""

import torch
import torch.nn.functional as F
from support import assert_near, assert_sum_near, ops, random_conv, scrambled, sprinkle, unit_filter

from torch_ext import functional


def check(rng, place, name, *args, **kwargs):
    def call(module, convert):
        return getattr(module, name)(*(convert(x) if isinstance(x, torch.Tensor) else x for x in args), **kwargs)

    expected = call(F, lambda x: x.double() if x.is_floating_point() else x)
    assert_sum_near(call(functional, lambda x: place(rng, x)), expected)


def maybe(rng, *shape):
    return rng.choice([None, torch.randn(shape)])


def conv3d(rng, place=scrambled, **shape):
    case = random_conv(rng, dims=3, symmetric=True, **shape)
    x, w = sprinkle(rng, torch.randn(case.input)), unit_filter(case.weight)
    check(rng, place, "conv3d", x, w, maybe(rng, len(w)), case.stride, case.padding[:3], case.dilation, case.groups)


def conv_transpose(rng, place=scrambled):
    dims, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 17])
    stride, dilation, taps = ([rng.randint(1, most) for _ in range(dims)] for most in (4, 3, 6 - dims))
    padding = [rng.randint(0, d * (k - 1) // 2) for k, d in zip(taps, dilation, strict=True)]
    extra = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    inputs, outputs = (rng.choice([1, rng.randint(1, 40 // groups)]) for _ in range(2))
    x = torch.randn(rng.randint(1, 2), groups * inputs, *(rng.randint(1, 12 // dims) for _ in range(dims)))
    w = torch.randn(x.size(1), outputs, *taps) / inputs**0.5
    check(
        rng,
        place,
        f"conv_transpose{dims}d",
        x,
        w,
        maybe(rng, groups * outputs),
        stride,
        padding,
        extra,
        groups,
        dilation,
    )


def plain_linear(rng, place=scrambled):
    x = sprinkle(
        rng, torch.randn(*[rng.randint(1, 4) for _ in range(rng.randrange(3))], rng.choice([1, 7, 64, 300, 2100]))
    )
    w = unit_filter((rng.randint(1, 90), x.size(-1)))
    check(rng, place, "linear", x, w, maybe(rng, len(w)))


def attention(rng, place=scrambled):
    batch, heads, shared = rng.randint(1, 2), rng.randint(1, 2), rng.choice([1, 1, 2])
    queries, keys = (rng.choice([1, rng.randint(1, 5), rng.randint(1, 70), rng.randint(1, 450)]) for _ in range(2))
    depth, value_depth = (rng.choice([16, 32, rng.randint(1, 40)]) for _ in range(2))
    q = torch.randn(batch, heads * shared, queries, depth)
    k, v = torch.randn(rng.choice([1, batch]), heads, keys, depth), torch.randn(batch, heads, keys, value_depth)
    shape = [rng.choice([1, size]) for size in (*q.shape[:3], keys)][rng.randrange(3) :]
    hidden = torch.rand(shape) < rng.choice([0.1, 0.9])
    mask = rng.choice([None, None, ~hidden, torch.randn(shape).masked_fill(hidden, -torch.inf)])
    options = {
        "is_causal": mask is None and rng.random() < 0.5,
        "scale": rng.choice([None, -0.3]),
        "enable_gqa": shared > 1,
    }
    if mask is None and rng.random() < 0.2:
        q.view(-1)[rng.randrange(q.numel())] = torch.nan
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        check(rng, place, "scaled_dot_product_attention", q, k, v, mask, **options)


def norms(rng, place=scrambled):
    groups, spatial = rng.randint(1, 4), [rng.choice([1, 3, rng.randint(1, 30)]) for _ in range(rng.randrange(4))]
    channels = groups * rng.choice([1, 2, rng.randint(1, 20)])
    x = sprinkle(rng, torch.randn(2, channels, *spatial) + rng.choice([0, 0, 1e4]))
    check(rng, place, "group_norm", x, groups, maybe(rng, channels), maybe(rng, channels), 1e-2)
    shape = x.shape[-rng.randint(1, 2) :]
    check(rng, place, "layer_norm", x, shape, maybe(rng, *shape), maybe(rng, *shape), 1e-2)
    check(rng, place, "rms_norm", x, shape, maybe(rng, *shape), 1e-2)


def softmax(rng, place=scrambled):
    x = torch.randn([rng.choice([1, 3, rng.randint(1, 80)]) for _ in range(rng.randint(1, 3))]) * rng.choice([1, 50])
    check(rng, place, "softmax", sprinkle(rng, x), rng.randrange(-x.dim(), x.dim()))


def interpolate(rng, place=scrambled):
    """Against float32, whose rounding of the coordinates is part of the result."""
    dims = rng.randint(1, 3)
    x = torch.randn(rng.randint(1, 2), rng.choice([1, 3, 20]), *(rng.randint(2, 45 // dims) for _ in range(dims)))
    sizes = {"size": [rng.randint(1, 90 // dims) for _ in range(dims)]}
    options = rng.choice(
        [sizes, {"scale_factor": [rng.choice([0.5, 1, 2, 2, 3, 1.7, 2.5, 1.1, 2.1]) for _ in range(dims)]}]
    )
    linear = {"mode": ["linear", "bilinear", "trilinear"][dims - 1], "align_corners": rng.random() < 0.5}
    options |= rng.choice([{"mode": "nearest"}, {"mode": "nearest-exact"}, linear, linear])
    x = place(rng, x)  # PyTorch's nearest pixels depend on the layout
    assert_near(functional.interpolate(x, **options), F.interpolate(x, **options))


def recurrence(rng, place=scrambled):
    kind, size, directions = rng.choice([torch.nn.LSTM, torch.nn.GRU]), rng.randint(1, 70), rng.randint(1, 2)
    layer = kind(3, size, bias=rng.random() < 0.7, batch_first=rng.random() < 0.5, bidirectional=directions == 2)
    x = torch.randn(rng.randint(1, 5), rng.randint(1, 5), 3)
    states = [torch.randn(directions, x.size(1 - layer.batch_first), size) for _ in range(1 + (kind is torch.nn.LSTM))]
    with torch.no_grad():
        terms = layer.all_weights
        gates = [place(rng, F.linear(x, each[0], *each[2:3])) for each in terms]
        weights, biases = ([place(rng, term) for each in terms for term in each[at : at + 1]] for at in (1, 3))
        results = ops.recurrence(gates, [place(rng, each) for each in states], weights, biases, layer.batch_first)
        expected = torch.utils._pytree.tree_leaves(layer(x, tuple(states) if len(states) == 2 else states[0]))
    for pair in zip(results, expected, strict=True):
        assert_sum_near(*pair)


ALL = [conv3d, conv_transpose, plain_linear, attention, norms, softmax, interpolate, recurrence]
