"""The operators under TorchScript, torch.compile and the Meta device."""

import io

import pytest
import torch
from cases import pair
from support import assert_near, assert_same, channels_last, needs_torchscript, ops, random_bytes

from torch_ext import functional

PROGRAM = """torch_ext program 2
input
conv inputs=0 weight=0 stride=2,1 padding=1,1,1,1 dilation=1,1 groups=1
flatten inputs=1
output inputs=1 planar=0
output inputs=2 planar=0"""


def samples():
    x, w, a = torch.randn(2, 4, 7, 9), torch.randn(6, 4, 3, 3), torch.randn(2, 5, 5)
    q, qw, zero, one, six = (
        random_bytes(x.shape, torch.uint8),
        random_bytes(w.shape, torch.int8),
        torch.tensor(3),
        torch.tensor(0.5),
        torch.rand(6),
    )
    window = [1, 1], [1, 1], [1, 1], 1
    return {
        "conv2d": (x, w, six, [2, 1], [1, 0]),
        "packed_conv2d": (channels_last(x), w),
        "fused_conv2d": (x, w, six, None, *window, "silu"),
        "fused_conv2d_pair": (x, w, six, *window, "relu", 0, 0, w[:, :1], six, *window[:3], 6),
        "fused_conv2d_concat": ([x, x], [w, w], [six, six], [1] * 18, "relu"),
        "interleave_channels": (x, channels_last(x)),
        "fused_conv_transpose2d": (x, w.transpose(0, 1), six, [2, 2], [1, 1], [0, 0]),
        "fused_linear": (a, a[0], None, a),
        "fused_elementwise": ([x, x], [], None, None, None, "gelu"),
        "max_pool2x2": (channels_last(x), [1, 1], True),
        "max_pool2d": (q, [3, 3], [2, 2]),
        "avg_pool2d": (x, [2, 2]),
        "global_avg_pool2d": (x,),
        "run_program": (PROGRAM, [x], [w]),
        "conv3d": (x[:, :, None], w[:, :, None], six, [1], [0, 1, 1]),
        "conv_transpose1d": (x[:, :, 0], w[:4, :, 0], None, [2], [1], [1], 2),
        "conv_transpose2d": (channels_last(x), w[:4], None, [2], [0], [0], 1, [2]),
        "conv_transpose3d": (x[:, :, None], w[:4, :, None]),
        "linear": (a, a[0], a[0, 0]),
        "scaled_dot_product_attention": (x, x[:, :2], x[:, :2], x[0, 0, :, :7] > 0, False, None, True),
        "layer_norm": (x, [7, 9], x[0, 0]),
        "rms_norm": (x, [9]),
        "group_norm": (channels_last(x), 2, six[:4]),
        "softmax": (x, 1),
        "interpolate": (channels_last(x), [14, 5], None, "linear"),
        "recurrence": ([x[0]], [x[:1, 0, :, :3]], [w[:, :, 0].flatten(0, 1)[:9]], None, False),
        "bmm": (a, a.mT),
        "baddbmm": (a[0], a, a),
        "baddbmm_": (a.clone(), a, a),
        "conv_int8": (channels_last(q), qw, zero),
        "zero_point_compensation": (qw, zero, [7, 9], [1], [1]),
        "qconv": (q, one, zero, qw, six, None, six, one, zero),
        "packed_qconv": (q, one, zero, qw, six),
        "quantized_conv2d": (q, pair(1, 3), qw, six, six, *window, pair(900, 5)),
        "quantized_linear": (q, pair(1, 3), qw.flatten(1)[:, :9], six, six, None),
        "three_body_forces": (six, torch.arange(7), torch.arange(6).flip(0)),
    }


@pytest.mark.parametrize("name", samples())
def test_opcheck(name):
    results = torch.library.opcheck(getattr(ops, name).default, samples()[name])
    assert set(results.values()) == {"SUCCESS"}


class Everything(torch.nn.Module):
    def forward(self, x, w):
        y = torch.ops.torch_ext.max_pool2x2(torch.ops.torch_ext.conv2d(x, w, None, [1, 1], [1, 1]))
        y = functional.max_pool2d(functional.conv2d(y, w, padding="same", dilation=(1, 2)), 2, 1)
        rows = functional.conv1d(y.flatten(2), w[:, :, 0], padding=1)
        product = functional.baddbmm(rows[:, :, :1], rows, rows.mT, alpha=0.5)
        torch.ops.torch_ext.baddbmm_(product, rows, rows.mT)
        q, qw = (x.abs() * 30).to(torch.uint8), (w * 30).to(torch.int8)
        sums = functional.conv_int8(q, qw, 7, padding=1) + torch.ops.torch_ext.zero_point_compensation(
            qw, torch.tensor(7), [1, 1], [1], [1]
        )
        y = functional.interpolate(functional.group_norm(y, 2), scale_factor=1.5, mode="bilinear")
        y = functional.conv3d(functional.conv_transpose2d(y, w).unsqueeze(2), w.unsqueeze(2), padding="same")
        y = functional.layer_norm(functional.linear(y.flatten(2).mT, w[:, :, 0, 0]), [4])
        y = functional.scaled_dot_product_attention(y, functional.rms_norm(y, [4]), functional.softmax(y, -1))
        forces = torch.ops.torch_ext.three_body_forces(w[0, 0, 0], torch.arange(4), torch.arange(3).flip(0))
        return functional.bmm(product, product), sums, functional.qconv(q, 0.5, 7, qw, 0.1, output_scale=9.0), forces, y


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.jit.script(model),
        lambda model: torch.jit.trace(model, (torch.randn(1, 4, 8, 8), torch.randn(4, 4, 3, 3))),
    ],
)
@needs_torchscript
def test_torchscript_round_trip(convert):
    file = io.BytesIO()
    torch.jit.save(convert(Everything()), file)
    file.seek(0)
    inputs = torch.randn(3, 4, 11, 14), torch.randn(4, 4, 3, 3)
    assert_same(torch.jit.load(file)(*inputs), Everything()(*inputs))


def test_compiles_as_one_graph():
    inputs = torch.randn(3, 4, 11, 14), torch.randn(4, 4, 3, 3)
    for actual, expected in zip(
        torch.compile(Everything(), fullgraph=True)(*inputs), Everything()(*inputs), strict=True
    ):
        assert_near(actual.float(), expected.float())
