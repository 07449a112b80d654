"""Small tools for the graph. Every operator's arguments are held by name, in `node.kwargs`.

`node.meta` holds "shape" (integers and sympy expressions), "dtype", and "layer", the module's path in the model.
"""

from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten


# For each operator that the epilogue can apply, its name and two parameters there.
ACTIVATIONS: dict[Any, Any] = {
    aten.relu: lambda _: ("relu", 0.0, 0.0),
    aten.relu6: lambda _: ("clamp", 0.0, 6.0),
    aten.hardtanh: lambda a: ("clamp", a["min_val"], a["max_val"]),
    aten.clamp: lambda a: ("relu", 0.0, 0.0) if (a["min"], a["max"]) == (0, None) else ("clamp", a["min"], a["max"]),
    aten.clamp_min: lambda a: ("relu", 0.0, 0.0) if a["min"] == 0 else ("clamp", a["min"], None),
    aten.leaky_relu: lambda a: ("leaky_relu", a["negative_slope"], 0.0),
    aten.hardsigmoid: lambda _: ("hardsigmoid", 0.0, 0.0),
    aten.hardswish: lambda _: ("hardswish", 0.0, 0.0),
    aten.sigmoid: lambda _: ("sigmoid", 0.0, 0.0),
    aten.silu: lambda _: ("silu", 0.0, 0.0),
    aten.gelu: lambda a: ("gelu" if a["approximate"] == "none" else "gelu_tanh", 0.0, 0.0),
}
ACTIVATION_ARGUMENTS = ("activation", "low", "high")  # what our operators call those three


def packet(node: Any) -> Any:
    """The operator that a node calls, without its overload. None for anything else."""
    return getattr(node.target, "overloadpacket", None) if isinstance(node, fx.Node) else None


def is_ours(node: Any) -> bool:
    return isinstance(node, fx.Node) and getattr(node.target, "namespace", None) == "torch_ext"


def named_arguments(target: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For an operator, all arguments by name and in the schema's order, defaults included."""
    if not isinstance(target, torch._ops.OpOverload):
        return args, kwargs
    schema = target._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return (), {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def call_arguments(target: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `named_arguments`: as few arguments as will do, since each costs time in every call."""
    if not isinstance(target, torch._ops.OpOverload):
        return list(args), dict(kwargs)

    def is_default(argument: Any) -> bool:
        value = kwargs[argument.name]
        comparable = not isinstance(value, Tensor | fx.Node) and not any(isinstance(x, Tensor) for x in _items(value))
        return argument.has_default_value() and comparable and value == argument.default_value

    positional = [argument for argument in target._schema.arguments if not argument.kwarg_only]
    while positional and is_default(positional[-1]):
        positional.pop()
    named = [argument.name for argument in target._schema.arguments if argument.kwarg_only and not is_default(argument)]
    return [kwargs[argument.name] for argument in positional], {name: kwargs[name] for name in named}


def _items(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else ()


def run(node: fx.Node, values: Any = None) -> Any:
    """Calls the node, with `values` for the nodes among its arguments."""
    args, kwargs = call_arguments(node.target, node.args, node.kwargs)
    args, kwargs = fx.map_arg((args, kwargs), lambda argument: values[argument])
    return node.target(*args, **kwargs)  # type: ignore[operator]


def describe(node: fx.Node, exported: fx.Node) -> None:
    value = exported.meta.get("val")
    if isinstance(value, Tensor):
        node.meta["dtype"] = value.dtype
        node.meta["shape"] = tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in value.shape)
    paths = [path for path, _ in exported.meta.get("nn_module_stack", {}).values()]
    node.meta["layer"] = paths[-1].removeprefix("model").removeprefix(".") if paths else ""


def shape(node: Any) -> tuple[Any, ...]:
    return node.meta.get("shape", ()) if isinstance(node, fx.Node) else ()


def dtype(node: Any) -> torch.dtype | None:
    return node.meta.get("dtype") if isinstance(node, fx.Node) else None


def first_input(node: fx.Node) -> Any:
    return next(iter(node.args or node.kwargs.values()), None)


def add(like: fx.Node, target: Any, *args: Any, sizes: Any = None, **kwargs: Any) -> fx.Node:
    """A new node before `like`, with its description."""
    with like.graph.inserting_before(like):
        node = like.graph.call_function(target, *named_arguments(target, args, kwargs))
    node.meta = {**like.meta, **({} if sizes is None else {"shape": tuple(sizes)})}
    return node


def update(node: fx.Node, **changes: Any) -> None:
    node.kwargs = {**node.kwargs, **changes}


def replace(node: fx.Node, value: Any) -> None:
    """Erases the node, and gives its users `value`: a node or a constant."""
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda argument: value if argument is node else argument
        )
    node.graph.erase_node(node)


def last_reads(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """For each node, the values that nothing reads after it."""
    last_reader = {source: node for node in graph.nodes for source in node.all_input_nodes}
    return {node: [source for source in node.all_input_nodes if last_reader[source] is node] for node in graph.nodes}


def remove_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        schema = getattr(node.target, "_schema", None)
        if (
            node.op == "call_function"
            and not node.users
            and (schema is None or (schema.returns and not node.is_impure()))
        ):
            graph.erase_node(node)
