"""Spells a node as a step of the engine. docs/programs.md lists the steps and their fields."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._library import ops
from torch_ext._passes import nodes
from torch_ext._passes.certainty import has_sure_dtype
from torch_ext._runtime.format import FORMAT_VERSION

aten = torch.ops.aten
Step = tuple[str, dict[str, Any]]  # its kind, and its fields: numbers, nodes for values, and tensors for weights
HEADER = f"torch_ext program {FORMAT_VERSION}"
VALUES = ("inputs", "residual", "gate", "mask")
IMAGE_RANKS = (4, 5)
VIEWS = ("slice", "flatten", "unflatten")


def engine_step(**fields: Any) -> Tensor:
    """The target of a node that no single operator stands for. Its arguments are a step's fields, and its `kind`."""
    lists = _as_lists(fields)
    (kind,), weights = lists.pop("kind"), dict[Tensor, int]()
    inputs = [value for name in VALUES for value in lists.get(name, ())]
    line = spelt((kind, lists), {value: index for index, value in enumerate(inputs)}, weights)
    text = [HEADER, *["input"] * len(inputs), line, f"output inputs={len(inputs)} planar=0"]
    return ops.run_program.default("\n".join(text), inputs, list(weights) or None)[0]


def spelt(step: Step, values: dict[Any, int], weights: dict[Any, int]) -> str:
    """One line of a program. Its weights join `weights`; a node among them is a view of a constant."""

    def number(field: str, item: Any) -> str:
        if field in VALUES:
            return str(values[item])
        if isinstance(item, Tensor | fx.Node):
            return str(weights.setdefault(item, len(weights)))
        return str(int(item) if isinstance(item, bool) else item)

    kind, fields = step
    return " ".join([kind, *(f"{name}={','.join(number(name, x) for x in items)}" for name, items in fields.items())])


engine_step.namespace = "torch_ext"  # type: ignore[attr-defined]


def add_step(like: fx.Node, kind: str, inputs: list[Any], sizes: Any = None, **fields: Any) -> fx.Node:
    step = nodes.add(like, engine_step, inputs=inputs, kind=kind, **fields, sizes=sizes)
    step.meta |= {"channels_last": is_image(step), "fused": (), "label": getattr(nodes.packet(like), "__name__", kind)}
    return step


def add_helper(like: fx.Node, target: Any, *args: Any, sizes: Any = (), **kwargs: Any) -> fx.Node:
    """A node that is no part of the layer's own work, such as a view."""
    node = nodes.add(like, target, *args, sizes=sizes, **kwargs)
    node.meta |= {"multiply_adds": 0, "channels_last": False, "fused": ()}
    return node


def is_image(node: Any) -> bool:
    """To the engine, whose other values are rows."""
    return len(nodes.shape(node)) in IMAGE_RANKS


def channel_dim(value: Any) -> int:
    rank = value.dim() if isinstance(value, Tensor) else len(nodes.shape(value))
    return 1 if rank in IMAGE_RANKS else rank - 1


def is_channels_last(node: Any) -> bool:
    if nodes.calls(node, aten.slice.Tensor):
        return is_channels_last(nodes.first_input(node))
    return is_image(node) and node.meta.get("channels_last", nodes.is_ours(node))


def is_float(value: Any) -> bool:
    """In every call, and with a dimension."""
    if isinstance(value, Tensor):
        return value.dtype == torch.float32 and value.layout == torch.strided and value.dim() > 0
    is_sure = isinstance(value, fx.Node) and has_sure_dtype(value)
    return is_sure and nodes.dtype(value) == torch.float32 and nodes.has_sure_rank(value) and bool(nodes.shape(value))


def require_float(*values: Any) -> None:
    for value in values:
        if isinstance(value, fx.Node):
            nodes.require_dtype(value, torch.float32)
            nodes.require_sure_rank(value)
        nodes.require(is_float(value), "its input need not be a float32 array in every call")


def require_constant(*terms: Any) -> None:
    nodes.require(not nodes.among(terms), "its parameters are computed in each call")
    require_float(*(term for term in terms if term is not None))


def _window(values: Any, *names: str) -> dict[str, Any]:
    counts = {name: 4 if name == "padding" else 2 for name in names}
    return {name: list(values[name]) * (count // max(1, len(values[name]))) for name, count in counts.items()}


def _epilogue(values: Any) -> dict[str, Any]:
    fields = {name: values.get(name) for name in ("bias", "residual", "output_range")}
    if values["activation"] != "none":
        fields["activation"] = [values["activation"], float(values["low"]), float(values["high"])]
    return fields


def _weighted(values: Any) -> dict[str, Any]:
    fields = {"inputs": values["input"], "weight": values["weight"], **_epilogue(values)}
    if "weight_scale" in values:
        fields["scale"] = values["weight_scale"]
        fields["ranges"] = [values["input_range"], *([] if fields["residual"] is None else [values["residual_range"]])]
    return fields


def _conv(node: Any) -> Step:
    values = node.kwargs
    window = _window(values, "stride", "padding", "dilation") | {"groups": values["groups"]}
    return "int8_conv" if "weight_scale" in values else "conv", _weighted(values) | window


def _linear(node: Any) -> Step | None:
    if not nodes.shape(node) or is_image(node):
        return None
    return "int8_linear" if "weight_scale" in node.kwargs else "linear", _weighted(node.kwargs)


def _transposed_conv(node: Any) -> Step:
    values = {**node.kwargs, "extra": node.kwargs["output_padding"]}
    return "transposed_conv", _weighted(values) | _window(values, "stride", "padding", "extra")


def _pool(node: Any) -> Step:
    values = {**node.kwargs, "kernel": node.kwargs["kernel_size"]}
    values["stride"] = values["stride"] or values["kernel"]
    fields = {
        "inputs": values["input"],
        "ceil_mode": values["ceil_mode"],
        **_window(values, "kernel", "stride", "padding"),
    }
    if "dilation" in values:
        return "max_pool", fields | _window(values, "dilation")
    return "avg_pool", fields | {"count_padding": values["count_include_pad"], "ranges": values["input_range"]}


def _pass(node: Any) -> Step:
    values = node.kwargs
    factor = "gate" if len(nodes.shape(values["scale"])) == 4 else "scale"
    fields = {"inputs": values["inputs"], "ranges": values["ranges"] or None, factor: values["scale"]}
    return "pass", fields | _epilogue(values) | {"bias": values["shift"]}


def _slice(node: Any) -> Step | None:
    source, dim, start, end, step = node.kwargs.values()
    sizes = nodes.shape(source)
    if not sizes or dim % len(sizes) != channel_dim(source) or not nodes.is_fixed(sizes[dim]):
        return None
    if step != 1 or nodes.among([start, end]):
        return None
    first, last, _ = slice(start, end).indices(int(sizes[dim]))
    return "slice", {"inputs": source, "channels": [first, max(first, last)]}


def _flatten(node: Any) -> Step | None:
    source, start, end = node.kwargs.values()
    return ("flatten", {"inputs": source}) if len(nodes.shape(source)) == 4 and (start, end % 4) == (1, 3) else None


def _unflatten(node: Any) -> Step | None:
    source, dim, sizes = node.kwargs.values()
    fits = len(nodes.shape(source)) == 2 and dim == 1 and list(sizes[1:]) == [1, 1]
    return ("unflatten", {"inputs": source}) if fits else None


SPELLINGS: dict[Any, Callable[[Any], Step | None]] = {
    ops.fused_conv2d.default: _conv,
    ops.quantized_conv2d.default: _conv,
    ops.fused_linear.default: _linear,
    ops.quantized_linear.default: _linear,
    ops.fused_conv_transpose2d.default: _transposed_conv,
    ops.max_pool2d.default: _pool,
    ops.avg_pool2d.default: _pool,
    ops.global_avg_pool2d.default: lambda n: ("mean", {"inputs": n.kwargs["input"], "ranges": n.kwargs["input_range"]}),
    ops.fused_elementwise.default: _pass,
    ops.interleave_channels.default: lambda n: ("interleave", {"inputs": list(n.kwargs.values())}),
    aten.slice.Tensor: _slice,
    aten.flatten.using_ints: _flatten,
    aten.unflatten.int: _unflatten,
}


def _as_lists(fields: Any) -> dict[str, list[Any]]:
    return {name: list(v) if isinstance(v, list | tuple) else [v] for name, v in fields.items() if v is not None}


def step_of(node: fx.Node) -> Step | None:
    """Each field is a list. None if the node stays an operator of its own, as one in float64 does."""
    if node.target is engine_step:
        fields = _as_lists(node.kwargs)
        return fields.pop("kind")[0], fields
    if not nodes.calls(node, *SPELLINGS) or not nodes.has_sure_rank(node):
        return None
    if nodes.dtype(node) not in (torch.float32, torch.uint8, None) or (step := SPELLINGS[node.target](node)) is None:
        return None
    fields = _as_lists(step[1])
    for name, items in fields.items():
        if any(isinstance(item, fx.Node) != (name in VALUES) for item in items):
            return None  # a constant for an input, or a weight that is computed in each call
        if any(isinstance(item, Tensor) and name == "scale" and item.dim() != 1 for item in items):
            return None
    return step[0], fields


def sole_source(source: Any, node: fx.Node, *kinds: str) -> dict[str, Any] | None:
    """The fields of a float32 step of one of these kinds, if only `node` reads its values."""
    step = step_of(source) if isinstance(source, fx.Node) and not source.meta.get("pinned") else None
    if step is None or step[0] not in kinds or nodes.readers(source) != [node]:
        return None
    return None if step[1].keys() & {"ranges", "output_range"} else step[1]


def extended(source: fx.Node, by: fx.Node, **changes: Any) -> fx.Node:
    """Gives the step at `source` more fields, for the work of node `by`. Returns the node that then stands for it."""
    kind, fields = step_of(source)  # type: ignore[misc]
    step = nodes.add(source, engine_step, **(fields | changes), kind=kind)
    step.meta["label"] = nodes.label(source)
    step.meta["fused"] = (*source.meta.get("fused", ()), nodes.label(by))
    nodes.replace(source, step)
    return step
