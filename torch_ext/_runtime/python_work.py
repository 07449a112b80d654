"""Estimates the work of the operators that a model's Python runs between our graphs."""

import contextlib
import math
from collections.abc import Iterator

from torch_ext._library import native
from torch_ext._runtime.report import COST_OF_AN_ELEMENT, Work

# For each matrix multiplication, the input whose last size is the length of its sums.
_LEFT_FACTORS = {"matmul": 0, "mm": 0, "bmm": 0, "linear": 0, "addmm": 1, "baddbmm": 1}
_READ_A_PART = ("index", "embedding", "gather", "take")  # of their first input
_FREE = ("empty", "new_empty")


def _multiply_adds(name: str, result: list[int], inputs: list[list[int]]) -> int:
    if name in _LEFT_FACTORS:
        return math.prod([*result, *inputs[_LEFT_FACTORS[name]][-1:]])
    if name.startswith("conv") and len(inputs) > 1:
        return math.prod([*(inputs[0] if "transpose" in name else result), *inputs[1][1:]])
    return 2 * math.prod([*result, inputs[1][-2]]) if name == "scaled_dot_product_attention" else 0


@contextlib.contextmanager
def logging(on: bool) -> Iterator[None]:
    before = native.set_logging(on)
    try:
        yield
    finally:
        native.set_logging(before)


def logged_work(place: str, cause: str) -> Work:
    """Since it was last asked for. `place` names the module whose Python ran, and `cause` says why it did."""
    work = Work()
    for qualified, result, inputs in native.take_logged_operators():
        if not (name := qualified.partition("::")[2]).startswith(_FREE):
            reads_a_part = name.startswith(_READ_A_PART) and "add" not in name
            elements = max(map(math.prod, [result, *inputs[reads_a_part:]]))
            count = _multiply_adds(name, result, inputs)
            work.add_left(place, name, cause, count, count + COST_OF_AN_ELEMENT * elements)
    return work
