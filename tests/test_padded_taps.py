"""Direct convolution leaves out the taps that lie on the padding of a small image."""

import pytest
import torch
from support import assert_near, assert_same, channels_last, ops, random_bytes, reference_conv, reference_conv_int8

from torch_ext._library import native

# Channels of a group, filter, stride, padding, dilation and groups. The channels put one run, several, or part of one
# into a chunk of the sum.
LAYERS = {
    "3x3": (175, (3, 3), 1, (1, 1, 1, 1), 1, 1),
    "3x3, short runs": (61, (3, 3), 1, (1, 1, 1, 1), 1, 1),
    "5x5": (130, (5, 5), 1, (2, 2, 2, 2), 1, 1),
    "1x7": (163, (1, 7), 1, (0, 3, 0, 3), 1, 1),
    "7x1": (163, (7, 1), 1, (3, 0, 3, 0), 1, 1),
    "strided": (50, (7, 7), 2, (3, 3, 3, 3), 1, 1),
    "dilated": (530, (3, 3), 1, (2, 2, 2, 2), 2, 1),
    "grouped": (62, (3, 3), 1, (1, 1, 1, 1), 1, 2),
    "windows of padding alone": (175, (3, 3), 1, (4, 0, 0, 5), 1, 1),
}


def shapes_and_window(layer):
    channels, taps, stride, padding, dilation, groups = LAYERS[layer]
    window = [stride] * 2, list(padding), [dilation] * 2, groups
    return (2, channels * groups, 7 * stride, 9), (70, channels, *taps), window


@pytest.mark.parametrize("layer", LAYERS)
def test_floats_have_the_same_bits_whatever_the_threads_and_the_layout(target, layer):
    native.force_algorithm("direct")
    x_shape, w_shape, window = shapes_and_window(layer)
    x, arguments = torch.randn(x_shape), (torch.randn(w_shape), torch.randn(w_shape[0]), *window)
    first = ops.packed_conv2d(x, *arguments)
    assert_near(first, reference_conv(x, *arguments))
    for threads in (1, 5):
        torch.set_num_threads(threads)
        assert torch.equal(ops.packed_conv2d(channels_last(x), *arguments), first)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("dtype", "zero"), [(torch.uint8, 0), (torch.uint8, 128), (torch.int8, -128), (torch.int8, 0)])
def test_integers_are_exact_whatever_the_padding_stands_for(target, layer, dtype, zero):
    native.force_algorithm("direct")
    x_shape, w_shape, window = shapes_and_window(layer)
    arguments = random_bytes(x_shape, dtype), random_bytes(w_shape, torch.int8), torch.tensor(zero), torch.tensor(0)
    assert_same(ops.conv_int8(*arguments, *window), reference_conv_int8(*arguments, *window))
