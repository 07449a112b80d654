"""The nodes that call the engine's operators. Their arguments are the fields of a program's line, by name."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._ir.program import CONSTANT_FIELDS, ProgramWriter, Result
from torch_ext._library import ops

LARGEST_RANK = 8
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
IMAGE_RANKS = (4, 5)
ACTIVATION_FIELDS = ("activation", "slopes")  # what an epilogue applies after the residual


@dataclass(frozen=True)
class Operator:
    kind: str
    namespace = "torch_ext"

    @property
    def __name__(self) -> str:
        return self.kind

    def __call__(self, **fields: Any) -> Tensor:
        """Runs one layer on its own, as calibration does."""
        writer = ProgramWriter()
        for name, value in fields.items():
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Tensor) and name not in CONSTANT_FIELDS:
                    writer.add_input(item)
        writer.add_operator(self.kind, fields, [result := Result()])
        rank = fields["inputs"][0].dim()
        writer.add_output(
            result, channels_last_order(rank) if rank in IMAGE_RANKS and "linear" not in self.kind else ()
        )
        return ops.run_program.default(**writer.arguments())[0]


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def kind(node: Any) -> str | None:
    return node.target.kind if isinstance(node, fx.Node) and isinstance(node.target, Operator) else None


def add(like: fx.Node, kind: str, inputs: list[Any], sizes: Any = None, **fields: Any) -> fx.Node:
    """A node before `like`, which does its work. A field of None is left out."""
    given = {name: value for name, value in {"inputs": inputs, **fields}.items() if value is not None}
    node = nodes.add(like, Operator(kind), **given, sizes=sizes)
    return describe(node, node, sure_dtype=True, channels_last=is_image(node), fused=(), label=nodes.label(like))


def add_glue(like: fx.Node, kind: str, inputs: list[Any], sizes: Any = None, **fields: Any) -> fx.Node:
    """The same for a node that does no layer's work, and whose result lies as its input does."""
    node = add(like, kind, inputs, sizes, **fields)
    follows = any(
        nodes.shape(each) and len(nodes.shape(each)) == len(nodes.shape(node)) and is_channels_last(each)
        for each in nodes.among(node.kwargs)
    )
    return describe(
        node, node, multiply_adds=0, channels_last=follows and kind in ("elementwise", "concat", "slice"), label=""
    )


def source(node: fx.Node) -> Any:
    return nodes.arguments(node)["inputs"][0]


def sole_source(value: Any, reader: fx.Node, *kinds: str) -> dict[str, Any] | None:
    """The fields of a float32 node of one of these kinds, if only `reader` reads its values."""
    if kind(value) not in kinds or nodes.readers(value) != [reader] or nodes.dtype(value) != torch.float32:
        return None
    return None if "qparams" in value.kwargs else value.kwargs


def extended(node: fx.Node, by: fx.Node, **changes: Any) -> fx.Node:
    """Gives a node more fields, for the work of node `by`."""
    nodes.update(node, **{name: value for name, value in changes.items() if value is not None})
    facts(node).fused += (nodes.label(by),)
    return node


def is_image(node: Any) -> bool:
    return len(nodes.shape(node)) in IMAGE_RANKS


def channel_dim(value: Any) -> int:
    """Of a layer's input or result."""
    rank = len(nodes.sizes(value))
    return 1 if rank in IMAGE_RANKS else rank - 1


def is_channels_last(node: Any) -> bool:
    if nodes.calls(node, torch.ops.aten.slice.Tensor):
        return is_channels_last(nodes.first_input(node))
    return is_image(node) and facts(node).channels_last


def is_supported(value: Any, *dtypes: torch.dtype) -> bool:
    """True for a tensor that has one of these dtypes, or else of the engine's, and one rank in every call."""
    dtype: torch.dtype | None
    if isinstance(value, Tensor):
        is_sure, dtype = value.layout == torch.strided and value.is_cpu, value.dtype
    else:
        is_sure, dtype = nodes.has_sure_dtype(value) and nodes.has_sure_rank(value), nodes.dtype(value)
    return is_sure and dtype in (dtypes or DTYPES) and len(nodes.sizes(value)) <= LARGEST_RANK


def is_float(value: Any) -> bool:
    """In every call, and with a dimension."""
    return is_supported(value, torch.float32) and bool(nodes.sizes(value))


def is_float_image(value: Any) -> bool:
    """A 2-D one, with the same number of channels in every call."""
    return len(nodes.shape(value)) == 4 and is_float(value) and nodes.has_fixed_size(value, 1)


def require_supported(*values: Any, dtypes: tuple[torch.dtype, ...] = DTYPES) -> None:
    for value in values:
        if isinstance(value, fx.Node):
            nodes.require_dtype(value, *dtypes)
            nodes.require_sure_rank(value)
        nodes.require(is_supported(value, *dtypes), "its input may have another dtype in another call")


def require_float(*values: Any) -> None:
    require_supported(*values, dtypes=(torch.float32,))
    nodes.require(all(map(nodes.sizes, values)), "its input is a scalar")


def require_constant(*terms: Any) -> None:
    nodes.require(not nodes.among(terms), "its parameters are computed in each call")
    require_float(*(term for term in terms if term is not None))


def require_integers(*values: Any) -> None:
    """Numbers, or sizes of the call."""
    kinds = {facts(each).python_type if isinstance(each, fx.Node) else type(each) for each in values}
    nodes.require(kinds <= {int}, "a size among its arguments is no integer")
