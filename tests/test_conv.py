import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, assert_same, channels_last, ops, random_conv, reference_conv, scripted

import torch_ext
from torch_ext._library import native

WINOGRAD = [name for name in native.algorithms() if name.startswith("winograd")]
NEVER_SKIP = ("generic", "sse")  # their vectors are too short for skipping zeros to pay


def test_every_vector_tail(target):
    for count in range(1, 35):
        for inputs, outputs, width, groups in [
            (count, 5, 9, 1),
            (5, count, 9, 1),
            (2, 2, count, 1),
            (count, count, 9, count),
        ]:
            x, w = torch.randn(1, inputs, 4, width), torch.randn(outputs, inputs // groups, 3, 3)
            for layout in (x, channels_last(x)):
                assert_near(ops.conv2d(layout, w, None, 1, 1, 1, groups), reference_conv(x, w, None, 1, [1], 1, groups))


@pytest.mark.parametrize(
    ("size", "taps", "padding"), [(4, 3, 7), (1, 7, 3), (2, 5, 2), (3, 1, 2), (40, 32, 0), (20, 16, 8)]
)
def test_extreme_filters_and_padding(target, size, taps, padding):
    x, w, bias = torch.randn(2, 6, size, size), torch.randn(18, 6, taps, taps), torch.randn(18)
    assert_near(ops.conv2d(x, w, bias, 1, padding), reference_conv(x, w, bias, 1, [padding]))


@pytest.mark.parametrize(
    ("x", "w", "stride", "groups"),
    [
        ((2, 70, 61, 67), (130, 70, 3, 3), 1, 1),
        ((1, 300, 30, 31), (200, 300, 1, 1), 1, 1),
        ((3, 96, 57, 59), (96, 1, 5, 5), 2, 96),
        ((1, 128, 40, 43), (128, 4, 3, 3), 1, 32),
        ((1, 40, 90, 301), (3, 40, 3, 3), 1, 1),
        ((9, 288, 7, 7), (160, 288, 3, 3), 2, 1),
        ((1, 24, 70, 75), (24, 24, 9, 9), 1, 1),
        ((2, 3, 131, 150), (64, 3, 7, 7), 2, 1),
        ((1, 104, 29, 30), (104, 8, 3, 3), 2, 13),
        ((1, 1024, 13, 14), (1024, 1024, 1, 1), 1, 1),
    ],
)
def test_many_blocks_agree_with_the_reference_on_any_thread_count(x, w, stride, groups):
    x, w = torch.randn(x), torch.randn(w)
    window = (stride, [w.size(2) // 2], 1, groups)
    expected = reference_conv(x, w, None, *window)
    for layout, operator in itertools.product((x, channels_last(x)), (ops.conv2d, ops.packed_conv2d)):
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(operator(layout, w, None, *window))
            assert_same(results[-1], results[0])
        assert_near(results[0], expected)


@pytest.mark.parametrize("algorithm", WINOGRAD)
def test_winograd_packs_one_weight_for_each_stride(target, algorithm):
    native.force_algorithm(algorithm)
    x, w = torch.randn(2, 3, 37, 41), torch.randn(20, 3, *((4, 4) if algorithm == "winograd_small" else (6, 5)))
    for stride in [(2, 2), (3, 2), (2, 3), (w.size(3) - 1,) * 2]:
        assert_near(ops.packed_conv2d(x, w, None, stride, 2), reference_conv(x, w, None, stride, [2]))
        assert native.latest_algorithm() == algorithm


@pytest.mark.parametrize("algorithm", ["winograd_small", "winograd_4x4", "winograd_large"])
@pytest.mark.parametrize("stride", [(2, 2), (1, 2), (2, 1), (3, 3)])
def test_winograd_leaves_out_only_zeros_at_a_stride(target, algorithm, stride):
    native.force_algorithm(algorithm)
    taps = {"winograd_small": 2, "winograd_4x4": 3, "winograd_large": 4}[algorithm]
    for channels, short in [(3, 1), (33, 1), (140, 1), (40, 2)]:
        sizes = [max(step + 1, taps * step - min(short, step - 1)) for step in stride]
        x, w = torch.randn(2, channels, 19, 22), torch.randn(20, channels, *sizes)
        x[0, 1, 7, 9] = float("inf")
        assert_near(ops.packed_conv2d(x, w, None, stride, 1), reference_conv(x, w, None, stride, [1]))
        assert native.latest_algorithm() == algorithm


@pytest.mark.parametrize("outputs", [1, 2, 3, 4])
def test_dot_products_read_only_their_windows(target, outputs):
    native.force_algorithm("dots")
    for inputs, taps in itertools.product([1, 5, 16, 37], [1, 3]):
        x, w = channels_last(torch.randn(2, inputs, 7, 9)), torch.randn(outputs, inputs, taps, taps)
        x[1, 0, 3, 4] = float("nan")
        assert_near(ops.conv2d(x, w), reference_conv(x, w))
        assert native.latest_algorithm() == "dots"


def test_expanded_tensors():
    x, w = torch.randn(1, 1, 9, 1).expand(2, 8, 9, 11), torch.randn(1, 8, 1, 3).expand(20, 8, 3, 3)
    bias = torch.ones(1).expand(20)
    assert_near(ops.conv2d(x, w, bias, 1, 1), reference_conv(x, w, bias, 1, [1]))


def test_empty_sizes():
    w, bias = torch.randn(4, 3, 3, 3), torch.randn(4)
    assert ops.conv2d(torch.empty(0, 3, 8, 8), w).shape == (0, 4, 6, 6)
    assert ops.conv2d(torch.randn(2, 3, 8, 8), w[:0]).shape == (2, 0, 6, 6)
    only_bias = bias.view(1, 4, 1, 1)
    assert_same(ops.conv2d(torch.empty(2, 0, 8, 8), w[:, :0], bias), only_bias.expand(2, 4, 6, 6))
    assert_same(ops.conv2d(torch.empty(1, 3, 0, 5), w, bias, 1, 2), only_bias.expand(1, 4, 2, 7))


@pytest.mark.parametrize(("last_input", "last_weight"), itertools.product([False, True], repeat=2))
def test_result_is_channels_last_if_input_or_weight_is(last_input, last_weight):
    x, w = torch.randn(2, 4, 6, 6), torch.randn(5, 4, 3, 3)
    x, w = channels_last(x) if last_input else x, channels_last(w) if last_weight else w
    y = ops.conv2d(x, w)
    assert y.is_contiguous(memory_format=torch.channels_last if last_input or last_weight else torch.contiguous_format)
    assert ops.conv2d(x.to("meta"), w.to("meta")).stride() == y.stride()


@pytest.mark.parametrize("algorithm", ["direct", *WINOGRAD])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_one_bad_value_reaches_only_the_windows_that_hold_it(target, algorithm, value):
    native.force_algorithm(algorithm)
    x, w = torch.randn(2, 16, 14, 14), torch.randn(16, 16, 3, 3)
    x[1, 3, 6, 9] = value
    y = ops.conv2d(x, w, None, 1, 1)
    assert (~y.isfinite()).sum() == 16 * 9
    assert_near(y, reference_conv(x, w, None, 1, [1]))


@pytest.mark.parametrize("algorithm", WINOGRAD)
@pytest.mark.parametrize("value", [-9999.0, 1e9, 3e37, float("nan")])
@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "groups"), [(3, 1, 1, 1), (3, 1, 2, 2), (3, 2, 1, 1), (7, 2, 1, 1)]
)
def test_an_outlier_stays_inside_the_windows_that_hold_it(target, algorithm, value, taps, stride, dilation, groups):
    native.force_algorithm(algorithm)
    x, w = torch.randn(2, 20, 23, 25), torch.randn(24, 20 // groups, taps, taps) / 10
    window = (stride, [taps // 2], dilation, groups)
    clean = ops.packed_conv2d(x, w, None, *window)
    marked = torch.zeros_like(x)
    x[1, 3, 9, 11], marked[1, 3, 9, 11] = value, 1
    outside = reference_conv(marked, torch.ones_like(w), None, *window) == 0
    y = ops.packed_conv2d(x, w, None, *window)
    assert_near(y[outside], clean[outside])
    assert_near(y, reference_conv(x, w, None, *window))
    assert_same(y[0], clean[0])


@pytest.mark.parametrize("spread", [8, 16, 30])
def test_a_value_just_short_of_an_outlier_keeps_the_stated_bound(spread):
    native.force_algorithm("winograd_4x4")
    x, w = torch.randn(1, 64, 24, 24).sign(), torch.randn(64, 64, 3, 3)
    x[:, :, ::6, ::6] *= spread
    quiet = F.max_pool2d(x.abs().amax(1, keepdim=True), 3, 1).expand(1, 64, 22, 22) == 1
    assert_near(ops.conv2d(x, w)[quiet], reference_conv(x, w)[quiet], 2e-4)


def test_a_weight_that_is_not_finite_spoils_only_its_channel():
    x, w = torch.randn(1, 32, 16, 16), torch.randn(32, 32, 3, 3)
    w[5, 0, 1, 1] = float("inf")
    assert_near(ops.packed_conv2d(x, w), reference_conv(x, w))


@pytest.mark.parametrize(
    ("algorithm", "taps"),
    [*((name, 2 if name == "winograd_small" else 3) for name in ["direct", *WINOGRAD]), ("winograd_large", 7)],
)
def test_tolerance_holds_at_2048_channels_on_uncentred_activations(algorithm, taps):
    native.force_algorithm(algorithm)
    x, w = torch.randn(1, 2048, 14, 14).relu() + 1, torch.randn(32, 2048, taps, taps)
    assert_near(ops.conv2d(x, w), reference_conv(x, w))
    assert native.latest_algorithm() == algorithm


def test_strict_mode_gives_the_same_bits_for_any_batch_size_and_layout(target):
    torch_ext.set_strict(True)
    rng = random.Random(1)
    for _ in range(40):
        case = random_conv(rng)
        x, w = torch.randn(4, *case.input[1:]), torch.randn(case.weight)
        whole = ops.packed_conv2d(x, w, None, *case.window)
        assert not native.latest_algorithm().startswith("winograd")
        assert_same(ops.packed_conv2d(channels_last(x[2:3]), channels_last(w), None, *case.window), whole[2:3])


@pytest.mark.parametrize(("name", "function"), [("sigmoid", torch.sigmoid), ("silu", F.silu)])
def test_smooth_activations_keep_their_digits_far_into_the_tails(target, name, function):
    x = torch.cat([torch.linspace(-59, 100, 16 * 7 * 99), torch.tensor([3e38, float("inf"), float("nan"), 0] * 28)])
    x = channels_last(x.view(1, 16, 100, 7))
    y = ops.fused_conv2d(x, torch.ones(16, 1, 1, 1), None, None, [1], [0], [1], 16, name)
    torch.testing.assert_close(y.double(), function(x.double()), rtol=5e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize(("inputs", "size"), [(87, 7), (171, 5), (3, 31)])
def test_a_narrow_layer_of_odd_depth_skips_padding_without_changing_a_bit(target, inputs, size):
    native.force_algorithm("direct")
    x, w = channels_last(torch.randn(3, inputs, size, size)), torch.randn(13, inputs, 3, 3)
    padded = ops.packed_conv2d(channels_last(F.pad(x, [1] * 4)), w, None, [1], [0], [1], 1)
    assert_same(ops.packed_conv2d(x, w, None, [1], [1], [1], 1), padded)
    assert_near(padded, reference_conv(x, w, None, 1, [1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("x", "outputs"), [((1, 1, 9, 11), 37), ((3, 300, 10, 13), 5), ((1, 40, 5, 5), 700), ((2, 130, 50, 51), 250)]
)
def test_a_pointwise_filter_multiplies_contiguous_planes_where_they_lie(target, dtype, x, outputs):
    x = torch.randn(x[0], 2 * x[1], *x[2:], dtype=dtype)[:, ::2]
    w, bias = torch.randn(x.size(1), outputs, 1, 1, dtype=dtype).transpose(0, 1), torch.randn(outputs, dtype=dtype)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(ops.conv2d(x, w, bias))
        assert native.latest_algorithm() == "matmul"
    assert_same(*results)
    assert_near(results[0], reference_conv(x, w, bias))
    assert_near(ops.conv2d(x, w), reference_conv(x, w))
    assert_near(ops.conv2d(x[..., 1:], w, bias), reference_conv(x[..., 1:], w, bias))


@pytest.mark.parametrize(
    ("image", "taps", "stride", "padding", "dilation"),
    [((9, 7), (5, 5), 2, 2, 1), ((3, 7), (3, 4), 1, 2, 2), ((1, 1), (3, 3), 1, 1, 1), ((4, 3, 3), (3, 2, 2), 2, 1, 1)],
)
def test_a_large_filter_on_a_tiny_image_is_one_matrix_multiplication(target, image, taps, stride, padding, dilation):
    x = torch.randn(1, 2 * 301, *image)[:, ::2]
    w, bias = torch.randn(199, 301, *taps), torch.randn(199)
    window = [stride] * len(image), [padding] * len(image), [dilation] * len(image)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append((ops.conv2d if len(image) == 2 else ops.conv3d)(x, w, bias, *window))
        assert native.latest_algorithm() == "matmul"
    assert_same(*results)
    assert_near(results[0], reference_conv(x, w, bias, *window))


@pytest.mark.parametrize("outputs", [7, 8, 9, 48, 56, 64, 130, 176])
def test_a_plain_call_gives_the_bits_of_packed_weights_however_it_cuts_them(target, outputs):
    native.force_algorithm("direct")
    x, w = channels_last(torch.randn(1, 19, 7, 7)), torch.randn(outputs, 19, 5, 5)
    packed = ops.packed_conv2d(x, w, None, [1], [2])
    assert_near(packed, reference_conv(x, w, padding=(2,)))
    for threads in (1, 2):
        torch.set_num_threads(threads)
        assert_same(ops.conv2d(x, w, None, 1, 2), packed)


@pytest.mark.parametrize("outputs", [64, 176])
def test_a_plain_winograd_call_recomputes_every_channel_of_a_spoiled_tile(target, outputs):
    native.force_algorithm("winograd_4x4")
    x, w = torch.randn(1, 16, 8, 8), torch.randn(outputs, 16, 3, 3)
    x[0, 3, 1, 1] = float("nan")
    assert_near(ops.conv2d(x, w, None, 1, 1), reference_conv(x, w, padding=(1,)))


def test_a_fused_convolution_with_one_output_runs_as_the_engine_would():
    ops.fused_conv2d(torch.randn(2, 20, 12, 7), torch.randn(1, 20, 1, 1), None, None, [1], [0], [1], 1)
    assert native.latest_algorithm() in native.algorithms()


def test_autocast_computes_in_float32():
    x, w = torch.randn(1, 4, 8, 8).bfloat16(), torch.randn(4, 4, 3, 3)
    with torch.autocast("cpu"):
        results = [ops.conv2d(x, w), ops.max_pool2x2(x), ops.bmm(x[0], x[0])]
    assert [result.dtype for result in results] == [torch.float32] * 3
    assert_near(results[0], reference_conv(x, w))


def test_backward_raises():
    y = ops.conv2d(torch.randn(1, 2, 4, 4, requires_grad=True), torch.randn(2, 2, 1, 1))
    with pytest.raises(RuntimeError, match="torch_ext::conv2d is not implemented"):
        y.sum().backward()


def test_no_work_goes_to_pytorchs_kernels():
    x, w = torch.randn(2, 8, 12, 12), torch.randn(8, 8, 3, 3)
    with torch.profiler.profile() as profile:
        ops.bmm(ops.max_pool2x2(ops.conv2d(x, w))[0], torch.ones(8, 5, 5).mT)
    ours = [event for event in profile.events() if event.name.startswith("torch_ext::")]
    assert [event.name for event in ours] == ["torch_ext::conv2d", "torch_ext::max_pool2x2", "torch_ext::bmm"]
    assert not [child.name for event in ours for child in event.cpu_children]


def test_subnormals_are_not_flushed():
    tiny = torch.full((1, 1, 1, 1), 1e-40)
    assert ops.conv2d(tiny, torch.ones(1, 1, 1, 1)).item() == tiny.item() != 0


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [0, (1, 2), "same", "valid"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_module_stands_in_for_pytorchs(mode, padding):
    theirs = torch.nn.Conv2d(6, 8, (4, 3), padding=padding, dilation=(1, 2), groups=2, padding_mode=mode)
    ours = torch_ext.nn.Conv2d(6, 8, (4, 3), padding=padding, dilation=(1, 2), groups=2, padding_mode=mode)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 6, 11, 12)
    for module, sample in itertools.product((ours, *scripted(ours)), (x, x[0])):
        assert_near(module(sample), theirs(sample))


@pytest.mark.parametrize("padding", [0, 2, (1,), [3], "same", "valid"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_functional_forms_match_pytorchs(padding):
    x, w, bias = torch.randn(2, 4, 9, 20), torch.randn(6, 2, 2, 4), torch.randn(6)
    for sample in (x, x[0]):
        arguments = (sample, w, bias, 1, padding, (1, 3), 2)
        assert_near(torch_ext.functional.conv2d(*arguments), F.conv2d(*arguments))
        arguments = (sample[..., 0, :], w[:, :, 0], bias, (1,), padding, 3, 2)
        assert_near(torch_ext.functional.conv1d(*arguments), F.conv1d(*arguments))


def count_sparse_products(call):
    torch.set_num_threads(1)  # each thread counts its own
    before = native.sparse_products()
    return call(), native.sparse_products() - before


@pytest.mark.parametrize("taps", [1, 3])
def test_skipping_zeros_changes_no_value(target, taps):
    """The plain operator keeps no weights, and so never skips."""
    native.force_algorithm("direct")
    x, w = channels_last((torch.randn(2, 300, 9, 9) - 0.7).relu()), torch.randn(200, 300, taps, taps)
    skipping, skipped = count_sparse_products(lambda: ops.packed_conv2d(x, w, None, 1, 1))
    dense, not_skipped = count_sparse_products(lambda: ops.conv2d(x, w, None, 1, 1))
    assert_same(skipping, dense)
    assert (skipped > 0) == (target not in NEVER_SKIP) and not_skipped == 0


@pytest.mark.parametrize("weight", [float("nan"), float("inf")])
def test_zeros_are_multiplied_by_weights_that_are_not_finite(target, weight):
    x, w = channels_last(torch.zeros(1, 64, 8, 8)), torch.randn(128, 64, 1, 1)
    y, skipped = count_sparse_products(lambda: ops.packed_conv2d(x, w))
    assert not y.any() and (skipped > 0) == (target not in NEVER_SKIP)
    w[77, 5] = weight
    assert_same(ops.packed_conv2d(x, w), F.conv2d(x, w))


@pytest.mark.parametrize(("batch", "size", "taps", "stride"), [(1, 7, 5, 1), (1, 57, 3, 2), (3, 30, 5, 1)])
def test_a_pair_in_one_pass_gives_the_values_of_two_calls(target, batch, size, taps, stride):
    x = torch.randn(batch, 24, size, size)
    first = torch.randn(72, 24, 1, 1), torch.randn(72)
    second = torch.randn(72, 1, taps, taps), torch.randn(72)
    plain, window = ([1], [0], [1], 1, "relu", 0, 0), ([stride], [taps // 2], [1], 72)
    expected = ops.fused_conv2d(ops.fused_conv2d(x, *first, None, *plain), *second, None, *window)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        assert_same(ops.fused_conv2d_pair(x, *first, *plain, *second, *window), expected)
        assert native.latest_algorithm() == "pair"


@pytest.mark.parametrize(("dilation", "stride"), [(6, 1), (12, 1), (20, 1), (9, 2)])
def test_taps_that_meet_only_padding_are_left_out(target, dilation, stride):
    x, w = torch.randn(2, 300, 16, 15), torch.randn(64, 300, 3, 3)
    window = [stride] * 2, [dilation] * 4, [dilation] * 2, 1
    expected = reference_conv(x, w, None, *window)
    residual = torch.randn(expected.shape)
    assert_near(ops.fused_conv2d(x, w, None, residual, *window), expected + residual)
    assert dilation == 6 or native.latest_algorithm() == "regions"
    assert_near(ops.packed_conv2d(x[..., :7], w, None, *window), reference_conv(x[..., :7], w, None, *window))


@pytest.mark.parametrize(("stride", "dilation", "padding"), [(2, 2, 2), (2, 4, 3), (3, 3, 0), (1, 3, 7), (2, 6, 1)])
def test_a_depthwise_filter_whose_stride_divides_its_dilation(target, stride, dilation, padding):
    x, w = channels_last(torch.randn(2, 20, 17, 71)), torch.randn(20, 1, 3, 3)
    window = [stride] * 2, [padding] * 4, [dilation] * 2, 20
    assert_near(ops.packed_conv2d(x, w, None, *window), reference_conv(x, w, None, *window))


@pytest.mark.parametrize("algorithm", ["winograd_2x2", "winograd_4x4", "winograd_row"])
@pytest.mark.parametrize(("padding", "dilation"), [(0, 1), (1, 1), (2, 2), (9, 1)])
def test_winograd_gives_the_same_bits_where_it_reads_its_input_in_place(target, algorithm, padding, dilation):
    native.force_algorithm(algorithm)
    wider, w = torch.randn(2, 23, 41, 48), torch.randn(24, 32, 3, 3)
    wider[1, 9, 11, 20], wider[0, 0, 39, 9] = 1e8, 1e8
    x, window = wider[..., 8:40].permute(0, 3, 1, 2), (1, [padding], dilation)
    y = ops.packed_conv2d(x, w, None, *window)
    assert native.latest_algorithm() == algorithm
    assert_same(y, ops.packed_conv2d(x.contiguous(), w, None, *window))
