"""The engine against the single operators, and against programs that are damaged."""

import random

import pytest
import torch
from cases import pair
from random_glue import RandomGlue, check_random_glue
from random_programs import HEADER, RandomProgram, check_random_program, damaged
from support import assert_near, assert_same, ops

from torch_ext._library import native


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_plan_gives_the_bits_of_the_single_operators(target, threads):
    torch.set_num_threads(threads)
    rng = random.Random(f"{target} {threads}")
    native.start_timing() if threads == 1 else None
    for _ in range(200 if threads == 1 else 60):
        check_random_program(rng)
    algorithms = {stage.algorithm for stage in native.stop_timing()}
    assert threads > 1 or {"bottleneck", "pair", "staged", "copy"} <= algorithms


@pytest.mark.parametrize("side", ["before", "after"])
def test_no_byte_outside_a_temporary_is_touched(target, side):
    rng = random.Random(f"{target} {side}")
    native.guard_outputs(side)
    try:
        for _ in range(40):
            check_random_program(rng)
            check_random_glue(rng)
    finally:
        native.guard_outputs("")


@pytest.mark.parametrize("threads", [1, 3])
def test_the_operators_between_layers_give_pytorchs_values(target, threads):
    torch.set_num_threads(threads)
    rng = random.Random(f"{target} {threads}")
    for _ in range(300):
        check_random_glue(rng)


@pytest.mark.parametrize("kind", [RandomProgram, RandomGlue])
def test_a_damaged_program_gets_a_clear_error(kind):
    rng, refused = random.Random(0), 0
    native.guard_outputs("after")
    try:
        for _ in range(60):
            program = kind(rng)
            tensors = program.inputs, program.weights
            on_meta = [[tensor.to("meta") for tensor in each] for each in tensors]
            for _ in range(50):
                text = damaged(rng, program.whole_text())
                try:
                    planned = ops.run_program(text, *on_meta)
                    if sum(output.numel() for output in planned) < 1 << 20 and "2147483647" not in text:
                        assert [y.shape for y in ops.run_program(text, *tensors)] == [y.shape for y in planned]
                except (RuntimeError, IndexError) as error:
                    assert str(error).startswith("run_program: ")
                    refused += 1
    finally:
        native.guard_outputs("")
    assert 1500 < refused < 3000


def test_a_later_format_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"format version 4.*Upgrade torch_ext"):
        ops.run_program("torch_ext program 4\nsomething new", [torch.ones(1)], [])


def test_empty_tensors():
    text = f"{HEADER}\ninput\nconv inputs=0 weight=0 bias=1 stride=1,1 padding=1,1,1,1 dilation=1,1 groups=1"
    text += "\noutput inputs=1 planar=1"
    for x, w in [((0, 3, 4, 4), (5, 3, 1, 1)), ((2, 0, 4, 4), (5, 0, 1, 1)), ((2, 3, 0, 4), (5, 3, 1, 1))]:
        x, w, bias = torch.randn(x), torch.randn(w), torch.randn(5)
        assert_same(ops.run_program(text, [x], [w, bias])[0], ops.conv2d(x, w, bias, 1, 1))


def test_a_gather_gives_zeros_for_a_place_outside_its_input():
    x, places = torch.randn(3, 20), torch.tensor([[3], [0], [1], [4], [-1], [2**31 - 1]], dtype=torch.int32)
    program = f"{HEADER}\ninput\ninput\ngather inputs=0,1\noutput inputs=2 planar=0"
    assert_same(ops.run_program(program, [x, places], None)[0], torch.cat([x, 0 * x.abs()])[[2, 3, 0, 3, 3, 3]])
    with pytest.raises(RuntimeError, match=r"run_program: .*dtype"):
        ops.run_program(program, [x, places.float()], None)


@pytest.mark.parametrize("name", ["silu", "gelu"])
def test_a_coarse_activation_stays_near_the_exact_one(target, name):
    x = torch.cat([torch.linspace(-12, 12, 5000), torch.tensor([-1e9, 1e3])]).view(1, -1, 1, 1)
    zero = torch.zeros_like(x, dtype=torch.uint8)  # a residual of bytes makes it a quantized pass
    y = ops.fused_elementwise([x], [pair(1, 0)], None, None, zero, f"coarse_{name}")
    assert ((y - getattr(torch.nn.functional, name)(x)).abs() <= 2e-3 * x.abs().clamp(max=1)).all()


def test_more_live_values_than_the_arena_searches_keep_their_own_memory():
    count, x = 2500, torch.randn(4, 256)
    scaled = [f"pass inputs=0 activation=leaky_relu,{index / count},0" for index in range(count)]
    sums = [f"add inputs={index + 1},{count + index}" for index in range(count)]
    program = "\n".join(["torch_ext program 2", "input", *scaled, *sums, f"output inputs={2 * count} planar=0"])
    expected = sum(torch.nn.functional.leaky_relu(x.double(), index / count) for index in [*range(count), count - 1])
    assert_near(ops.run_program(program, [x], None)[0], expected, 1e-4)


@pytest.mark.parametrize("channels", [9, 10, 18, 35, 70])
def test_a_fused_depthwise_layer_with_a_partial_vector_is_right_on_many_threads(target, channels):
    x, expand, depthwise = torch.randn(1, 400, 14, 14), torch.randn(channels, 400, 1, 1), torch.randn(channels, 1, 3, 3)
    lines = [
        "torch_ext program 3",
        "input",
        "constant",
        "constant",
        "conv inputs=%0 weight=%1 stride=1,1 padding=0,0,0,0",
    ]
    lines += [f"conv inputs=%3 weight=%2 stride=1,1 padding=1,1,1,1 groups={channels}", "output inputs=%4"]
    expected = torch.conv2d(torch.conv2d(x, expand), depthwise, None, 1, 1, 1, channels)
    for threads in (2, 3, 5, 9):
        torch.set_num_threads(threads)
        assert_near(ops.run_program("\n".join(lines), [x], [expand, depthwise])[0], expected, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_unpacked_weights_give_the_same_bits_on_any_threads(target, dtype, is_transposed):
    layer = "linear inputs=%0 weight=%1 bias=%2 unpacked=1"
    text = f"torch_ext program 3\ninput\nconstant\nconstant\n{layer}\noutput inputs=%3"
    weight, bias = (torch.randn(1030, 530).T if is_transposed else torch.randn(530, 1030)).to(dtype), torch.randn(530)
    native.guard_outputs("after")
    try:
        for rows in (1, 3, 21, 131):
            x, results = torch.randn(rows, 1030), []
            for threads in (1, 3):
                torch.set_num_threads(threads)
                results += ops.run_program(text, [x], [weight, bias])
            assert_same(*results)
            assert_near(results[0], x.double() @ weight.double().T + bias)
    finally:
        native.guard_outputs("")
