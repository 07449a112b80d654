"""What the compiler knows of a node."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx


@dataclass(frozen=True)
class Memory:
    """How a result lay when PyTorch ran the node."""

    order: tuple[int, ...]  # the dimensions, outermost in memory first
    shared_with: tuple[int, ...]  # indices into the node's `all_input_nodes`


@dataclass
class Facts:
    # Its type. Sizes are integers and sympy expressions. A sure dtype or rank is the same in every call.
    dtype: torch.dtype | None = None  # of a tensor
    shape: tuple[Any, ...] = ()
    python_type: type | None = None  # of anything else
    expression: Any = None  # of an integer that was traced
    sure_dtype: bool = False
    sure_rank: bool = True
    sure_sizes: bool = True  # false behind a slice whose bounds may lie outside its tensor in another call

    # Where it comes from.
    layer: str = ""  # the module's path in the model
    origin: str = ""  # the name of the captured node
    value: Tensor | None = None  # of a `get_attr` node
    path: str = ""  # likewise
    learned: bool = False  # a constant that is in the model's `state_dict`, or is computed from one that is
    literals: tuple[Any, ...] = ()  # those of its constants that are not
    linear: bool = False  # it was a linear layer, though it may run as a 1x1 convolution

    # Its memory.
    memory: Memory | None = None
    shares_memory: bool = False  # with an argument, though its schema does not say so
    channels_last: bool = False
    pinned: bool = False  # no pass may change, move or look through the node
    varies: bool = False  # it must run in each call, though its arguments may be constants or its result unused
    written: bool = False  # of an `own` node
    fence: bool = False  # it holds its place among the writes, for a reader that may move
    padded: bool = False  # a list of indices, which ends before its first negative one
    appends: bool = False  # a concatenation that may share the memory of its first input
    overwrites: bool = False  # an `index_copy` that may
    last_write: fx.Node | None = None  # to a constant

    # Its precision.
    int16: bool = False  # its matrix multiplications may be rounded to that
    bfloat16: bool = False  # or to this, as all of the model's own are
    rotated: bool = False  # its weights may be rotated, and rounded to int8
    quantized: bool = False  # it is uint8 with a scale and a zero point
    kept: bool = False  # in float32, by `keep_float`
    key: Hashable = None  # under which calibration files it
    name: str = ""  # its layer's path in the whole model
    error: float | None = None  # that int8 adds to it

    # For the report, at the captured sizes.
    multiply_adds: int = 0
    elements: int = 0
    label: str = ""
    fused: tuple[str, ...] = ()
    left: str = ""  # why a pass left the node to PyTorch


def facts(node: fx.Node) -> Facts:
    return node.meta.get("facts") or node.meta.setdefault("facts", Facts())


def fields_of(node: fx.Node) -> dict[str, Any]:
    """Those of its facts that are set. `Facts` takes them as keywords."""
    return {name: value for name, value in vars(facts(node)).items() if value is not getattr(Facts, name)}


def describe(node: fx.Node, like: fx.Node, **changes: Any) -> fx.Node:
    """Gives a node the facts of another, or its own, with these changes."""
    known = object.__new__(Facts)  # `dataclasses.replace` took a seventh of the passes' time
    vars(known).update(vars(facts(like)), **changes)
    node.meta.clear()
    node.meta["facts"] = known
    return node
