import itertools

import pytest
import torch
from support import as_saved, assert_same, channels_last, ops, random_bytes, reference_conv_int8

import torch_ext
from torch_ext._library import native

ZERO = torch.tensor(0)


@pytest.mark.parametrize("algorithm", ["direct", "unwidened direct", "planar", "winograd_2x2", "winograd_4x4"])
@pytest.mark.parametrize(("weight", "weight_zero"), [(-128, 0), (127, 0), (-128, 127)])
def test_extreme_values_do_not_saturate(target, algorithm, weight, weight_zero):
    native.force_algorithm(algorithm)
    # The longer sum is past what integer Winograd can hold, and near int32's own limit.
    for channels, (value, zero) in itertools.product([64, 3600], [(255, 0), (0, 255)]):
        x, w = (
            torch.full((1, channels, 4, 4), value, dtype=torch.uint8),
            torch.full((3, channels, 3, 3), weight, dtype=torch.int8),
        )
        zeros = torch.tensor(zero), torch.tensor(weight_zero)
        assert_same(ops.conv_int8(x, w, *zeros, 1, 1), reference_conv_int8(x, w, *zeros, 1, [1]))


@pytest.mark.parametrize(("channels", "is_exact"), [(114, True), (115, False)])
def test_the_large_winograd_tile_serves_only_sums_that_it_can_hold(target, channels, is_exact):
    native.force_algorithm("winograd_4x4")
    stripes = torch.tensor([0, 1, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1], dtype=torch.bool)
    images = [stripes[:, None] | True, stripes[:, None] == stripes, stripes[:, None] != stripes]
    x = (torch.stack([each.expand(12, 12) for each in images]) * 255).to(torch.uint8)[:, None].repeat(1, channels, 1, 1)
    signs = torch.tensor([1, -1, 1])
    filters = [torch.full((3, 3), -128), torch.full((3, 3), 127), signs[:, None] * signs * 127]
    w = torch.stack(filters).to(torch.int8)[:, None].repeat(1, channels, 1, 1)
    assert_same(ops.conv_int8(x, w, ZERO, ZERO, 1, 1), reference_conv_int8(x, w, ZERO, ZERO, 1, [1]))
    assert (native.latest_algorithm() == "winograd_4x4") == is_exact


def assert_winograd_with_kept_weights_is_exact(algorithm, x, w):
    """Kept weights take paired products, where the CPU has them."""
    terms = torch.tensor([1.0, 0.0]), w, torch.ones(len(w)), torch.zeros(len(w)), [1, 1], [0] * 4, [1, 1], 1, None
    native.force_algorithm(algorithm)
    assert_same(ops.quantized_conv2d(x, *terms), reference_conv_int8(x, w, ZERO, ZERO, 1, [0]).float())
    assert native.latest_algorithm() == algorithm


@pytest.mark.parametrize("algorithm", ["winograd_2x2", "winograd_4x4"])
def test_the_largest_input_of_each_winograd_point_meets_the_largest_weight(target, algorithm):
    def extremes(signs, low, high, dtype):
        products = torch.einsum("ay,bx->abyx", *[torch.tensor(signs)] * 2).flatten(0, 1)
        return torch.where(torch.cat([products, -products]) > 0, high, low).to(dtype)[:, None].repeat(1, 8, 1, 1)

    rows = [[1, 0, -1, 0, 1, 0], [0, -1, -1, 1, 1, 0], [0, 1, -1, -1, 1, 0], [0, 1, 0, -1, 0, 1]]
    x, w = extremes(rows, 0, 255, torch.uint8), extremes([[1, 1, 1], [1, -1, 1]], -128, 127, torch.int8)
    assert_winograd_with_kept_weights_is_exact(algorithm, x, w)


@pytest.mark.parametrize(
    ("algorithm", "channels"), [("winograd_2x2", 5), ("winograd_2x2", 531), ("winograd_4x4", 23), ("winograd_4x4", 270)]
)
def test_winograd_is_exact_at_any_depth(target, algorithm, channels):
    x, w = random_bytes((1, channels, 13, 11), torch.uint8), random_bytes((83, channels, 3, 3), torch.int8)
    assert_winograd_with_kept_weights_is_exact(algorithm, x, w)


@pytest.mark.parametrize("algorithm", ["winograd_2x2", "winograd_4x4"])
def test_winograd_is_exact_on_volumes(target, algorithm):
    native.force_algorithm(algorithm)
    x, w = random_bytes((2, 19, 11, 9, 10), torch.uint8), random_bytes((21, 19, 3, 3, 3), torch.int8)
    zero = torch.tensor(77)
    assert_same(ops.conv_int8(x, w, zero, ZERO, 1, 1), reference_conv_int8(x, w, zero, ZERO, 1, [1]))
    assert native.latest_algorithm() == algorithm


@pytest.mark.parametrize("output_range", [None, torch.tensor([0.5, 100.0])], ids=["float32", "uint8"])
def test_taps_that_meet_only_padding_are_left_out(target, output_range):
    x, w = random_bytes((2, 300, 16, 15), torch.uint8), random_bytes((64, 300, 3, 3), torch.int8)
    terms = torch.tensor([0.01, 77.0]), w, torch.rand(64) / 100, torch.randn(64), [1, 1]
    actual = ops.quantized_conv2d(x, *terms, [12] * 4, [12, 12], 1, output_range)
    assert native.latest_algorithm() == "regions"
    padded = torch.nn.functional.pad(x, [12] * 4, value=77)
    assert_same(actual, ops.quantized_conv2d(padded, *terms, [0] * 4, [12, 12], 1, output_range))


@pytest.mark.parametrize("weight", [-128, 127])
def test_unwidened_products_are_exact_for_every_pair_of_bytes(target, weight):
    native.force_algorithm("unwidened direct")
    pairs = torch.cartesian_prod(*[torch.arange(256)] * 2).to(torch.uint8)
    x = torch.cat([pairs, pairs.roll(12345, 0)], 1).view(1, 256, 256, 4).permute(0, 3, 1, 2)
    w = torch.cat([torch.full((1, 4, 1, 1), weight, dtype=torch.int8), random_bytes((18, 4, 1, 1), torch.int8)])
    assert_same(ops.conv_int8(x, w, ZERO), reference_conv_int8(x, w, ZERO, ZERO, 1, [0]))
    assert (native.latest_algorithm() == "unwidened direct") == (target == "avx2")


@pytest.mark.parametrize("share", [0, 0.02, 0.3])
@pytest.mark.parametrize(("channels", "taps", "stride"), [(5, 3, 1), (260, 1, 2), (1100, 1, 1), (132, 3, 2)])
def test_unwidened_products_are_exact_wherever_the_large_inputs_lie(target, share, channels, taps, stride):
    native.force_algorithm("unwidened direct")
    x, w = random_bytes((2, channels, 9, 11), torch.uint8), random_bytes((37, channels, taps, taps), torch.int8)
    x = channels_last(torch.where(torch.rand(x.shape) < share, 255, x // 2))
    expected = reference_conv_int8(x, w, ZERO, ZERO, stride, [taps // 2])
    assert_same(ops.conv_int8(x, w, ZERO, None, stride, taps // 2), expected)


@pytest.mark.parametrize(("zero_point", "is_unwidened"), [(0, True), (128, False)])
def test_a_quantized_layer_without_vnni_widens_only_inputs_that_are_mostly_large(target, zero_point, is_unwidened):
    x, w = channels_last(random_bytes((1, 256, 9, 9), torch.uint8)), random_bytes((128, 256, 1, 1), torch.int8)
    ops.quantized_conv2d(
        x, torch.tensor([0.1, zero_point]), w, torch.ones(128), torch.zeros(128), [1], [0], [1], 1, None
    )
    assert (native.latest_algorithm() == "unwidened direct") == (is_unwidened and target == "avx2")


def test_sums_that_could_overflow_are_refused():
    x, w = torch.zeros(1, 70_000, 1, dtype=torch.uint8), torch.full((1, 70_000, 1), 127, dtype=torch.int8)
    with pytest.raises(RuntimeError, match="conv_int8: weight could overflow int32"):
        ops.conv_int8(x, w, ZERO)
    assert ops.conv_int8(x, w, torch.tensor(128)).item() == -128 * 127 * 70_000
    with pytest.raises(RuntimeError, match=r"bias .* could overflow int32"):
        torch_ext.functional.qconv(x, 1.0, 128, w, 1.0, bias=torch.tensor([2**30], dtype=torch.int32))


@pytest.mark.parametrize(
    ("shape", "filters", "groups"),
    [((2, 70, 45, 47), (130, 70, 3, 3), 1), ((2, 72, 61, 50), (72, 1, 5, 5), 72), ((1, 3, 150, 161), (40, 3, 7, 7), 1)],
)
def test_many_blocks(target, shape, filters, groups):
    x, w, zx = (
        random_bytes(shape, torch.uint8),
        random_bytes(filters, torch.int8),
        random_bytes(shape[1:2], torch.uint8),
    )
    expected = reference_conv_int8(x, w, zx, None, 1, [2], 1, groups)
    for layout in (x, channels_last(x)):
        assert_same(ops.conv_int8(layout, w, zx, None, 1, 2, 1, groups), expected)


def test_border_classes_of_the_manuals_example():
    w = torch.ones(1, 1, 3, 3, dtype=torch.int8)
    edge, middle = [5, 3, 3, 3, 5], [3, 0, 0, 0, 3]
    term = ops.zero_point_compensation(w, torch.tensor(1), [4, 5], 1, 1, padding_only=True)
    assert term.tolist() == [[edge, middle, middle, edge]]


def test_ties_round_to_even_before_the_zero_point_is_added(target):
    x, w = torch.arange(8, dtype=torch.uint8).view(1, 1, 8), torch.ones(1, 1, 1, dtype=torch.int8)
    y = torch_ext.functional.qconv(x, 1.0, 0, w, 1.0, output_scale=2.0, output_zero_point=1)
    assert y.flatten().tolist() == [1, 1, 2, 3, 3, 3, 4, 5]


@pytest.mark.parametrize(("dtype", "zero_point"), [(torch.uint8, 0), (torch.uint8, 201), (torch.int8, -77)])
def test_results_far_beyond_int32_saturate(target, dtype, zero_point):
    x, w = torch.full((1, 4, 9), 255, dtype=torch.uint8), torch.tensor([127, -127, 0] * 23, dtype=torch.int8)
    output = {"output_scale": 1e-9, "output_zero_point": zero_point, "output_dtype": dtype}
    y = torch_ext.functional.qconv(x, 1.0, 0, w.view(-1, 1, 1).repeat(1, 4, 1), 1.0, **output)
    assert y[0].T.tolist() == [[torch.iinfo(dtype).max, torch.iinfo(dtype).min, zero_point] * 23] * 9


def test_module_is_qconv_and_follows_its_state_dict():
    x, w = random_bytes((2, 8, 9, 9), torch.int8), random_bytes((6, 4, 3, 3), torch.uint8)
    scales, bias = torch.rand(6) + 0.1, torch.randn(6)
    options = {
        "weight_zero_point": 120,
        "bias": bias,
        "output_scale": 900.0,
        "output_zero_point": 7,
        "groups": 2,
        "output_dtype": torch.uint8,
    }

    def module(zero_point):
        return torch_ext.nn.QuantizedConv(
            w, scales, input_scale=0.5, input_zero_point=zero_point, padding="same", **options
        )

    first = module(-3)
    for zero_point in (-3, 40):
        first.load_state_dict(module(zero_point).state_dict())
        expected = torch_ext.functional.qconv(x, 0.5, zero_point, w, scales, padding=1, **options)
        assert_same(first(x), expected)
        assert_same(as_saved(first)(x), expected)


@pytest.mark.parametrize("dims", [2, 3])
def test_layout_follows_input_or_weight(dims):
    x, w = random_bytes((2, 4, *[5] * dims), torch.uint8), random_bytes((3, 4, *[2] * dims), torch.int8)
    assert ops.conv_int8(x, w, ZERO).is_contiguous()
    for y in (ops.conv_int8(channels_last(x), w, ZERO), ops.conv_int8(x, channels_last(w), ZERO)):
        assert y.movedim(1, -1).is_contiguous()


def test_empty_sizes():
    w = random_bytes((4, 3, 3), torch.int8)
    assert ops.conv_int8(torch.empty(0, 3, 8, dtype=torch.uint8), w, ZERO).shape == (0, 4, 6)
    assert not ops.conv_int8(torch.empty(2, 0, 8, dtype=torch.uint8), w[:, :0], ZERO).any()
    assert not ops.conv_int8(torch.empty(2, 3, 0, dtype=torch.uint8), w, torch.tensor(9), None, 1, 2).any()
