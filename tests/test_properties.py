"""Seeded random shapes, strides, layouts and values, on every target and with every algorithm forced."""

import random

import cases
import layer_cases
import pytest

from torch_ext._library import native


@pytest.mark.parametrize("case", cases.ALL)
def test_operator_matches_its_reference(target, case):
    rng = random.Random(f"{target} {case.__name__}")
    for _ in range(60):
        case(rng)


@pytest.mark.parametrize("case", cases.CONVOLUTIONS)
@pytest.mark.parametrize("algorithm", [name for name in native.algorithms() if not name.startswith("paired")])
def test_no_algorithm_hides_behind_the_plan(target, algorithm, case):
    is_float, is_winograd = case in (cases.conv2d, cases.fused_conv2d), algorithm.startswith("winograd")
    native.force_algorithm(algorithm)
    rng = random.Random(f"{target} {algorithm} {case.__name__}")
    exists = is_float or algorithm in ("direct", "depthwise", "planar", "winograd_2x2", "winograd_4x4")  # in integers
    if algorithm == "unwidened direct":
        exists = target == "avx2" and not is_float
    used = 0
    for _ in range(400 if exists else 5):
        case(rng, unit_stride=is_winograd and rng.random() < 0.5)
        used += native.latest_algorithm() == algorithm
        if used == 12:
            break
    assert used == (12 if exists else 0)


@pytest.mark.parametrize("algorithm", [name for name in native.algorithms() if name.startswith("winograd")])
def test_winograd_on_volumes(target, algorithm):
    native.force_algorithm(algorithm)
    rng, used = random.Random(f"{target} {algorithm}"), 0
    for _ in range(40):
        layer_cases.conv3d(rng, unit_stride=True)
        used += native.latest_algorithm() == algorithm
    assert used > 3
