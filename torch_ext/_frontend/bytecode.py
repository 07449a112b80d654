"""What can be told of a model's Python from its code objects."""

import dis
import itertools
from collections.abc import Collection, Iterable
from types import CodeType

LAYOUT_METHODS = ("is_contiguous", "stride", "dim_order")
# What an operator raises for bad values, and what a handler may catch it as.
OPERATOR_ERRORS = {"RuntimeError", "IndexError", "LookupError", "LinAlgError", "Exception", "BaseException"}


def operands(codes: Iterable[CodeType], opname: str) -> set[str]:
    return {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == opname}


def assigned_attributes(codes: Collection[CodeType]) -> set[str]:
    """By name, of any object. A few others may be among them."""
    by_call = (code for code in codes if not {"setattr", "register_buffer"}.isdisjoint(code.co_names))
    return operands(codes, "STORE_ATTR") | {each for code in by_call for each in code.co_consts if type(each) is str}


def asks_for_strides(codes: Iterable[CodeType]) -> bool:
    return any(
        step.argval in LAYOUT_METHODS and (step.opname == "LOAD_METHOD" or "NULL" in step.argrepr)
        for code in codes
        for step in dis.get_instructions(code)
    )


def catches_operator_errors(code: CodeType) -> bool:
    steps = [step.opname for step in dis.get_instructions(code)]
    has_handler = "POP_EXCEPT" in steps and any(name.endswith("_EXC_MATCH") for name in steps)
    is_bare = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(steps) or (
        "SETUP_FINALLY" in steps and "POP_EXCEPT" in steps and not has_handler  # as Python 3.10 spells it
    )
    return is_bare or ((has_handler or "suppress" in code.co_names) and not OPERATOR_ERRORS.isdisjoint(code.co_names))
