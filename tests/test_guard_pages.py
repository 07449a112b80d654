"""Every input and output begins or ends at a page that faults when it is touched."""

import random

import cases
import pytest
import torch
from support import channels_last, ops, run_python

from torch_ext._library import native


def at_guard_page(rng, tensor):
    """A dense copy, in memory that the operators' own allocator has put against a guard page."""
    if tensor.dim() > 2 and rng.random() < 0.5:
        tensor = channels_last(tensor)
    memory = ops.max_pool2d(torch.zeros(1, 1, 1, max(1, tensor.nbytes), dtype=torch.uint8), 1)
    return (
        torch.empty(0, dtype=tensor.dtype)
        .set_(memory.untyped_storage(), 0, tensor.shape, tensor.stride())
        .copy_(tensor)
    )


@pytest.mark.parametrize("side", ["before", "after"])
def test_no_byte_outside_a_tensor_is_touched(target, side):
    rng = random.Random(f"{target} {side}")
    native.guard_outputs(side)
    try:
        for case in cases.ALL * 25:
            case(rng, at_guard_page)
        for algorithm in native.algorithms():
            native.force_algorithm(algorithm)
            for case in cases.CONVOLUTIONS * 6:
                case(rng, at_guard_page, unit_stride=algorithm.startswith("winograd"))
    finally:
        native.guard_outputs("")


@pytest.mark.parametrize(("side", "offset"), [("before", -1), ("after", 12)])
def test_the_guard_page_does_fault(side, offset):
    code = f"""
import ctypes, resource, torch, torch_ext
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
torch_ext._library.native.guard_outputs("{side}")
y = torch.ops.torch_ext.max_pool2d(torch.zeros(1, 1, 1, 3), 1)
print("allocated", flush=True)
ctypes.string_at(y.data_ptr() + {offset}, 1)
"""
    result = run_python(code, check=False)
    assert result.stdout.startswith("allocated") and result.returncode != 0
