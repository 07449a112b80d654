"""Small tools for a graph. Every operator's arguments are held by name, in `node.kwargs`."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext import _torch_compat as compat
from torch_ext._fx.facts import describe, facts

aten = torch.ops.aten
NARROW = (torch.bfloat16, torch.float16)
Rule = Callable[[Any], Any]  # takes a node, and may return one to replace it
Rules = Mapping[Any, Rule]


class Unsupported(Exception):
    """A rule does not apply to a node. The message says why, in the report."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def apply(rule: Rule, node: fx.Node) -> None:
    """A rule raises Unsupported before it changes any node that was there."""
    if facts(node).pinned:
        return
    try:
        replacement = rule(node)
    except Unsupported as reason:
        facts(node).left = str(reason)
    else:
        if replacement is not None:
            replace(node, replacement)


def apply_rules(graph: fx.Graph, rules: Rules) -> None:
    """Rules are keyed by overload, so that none meets arguments that it was not written for."""
    for node in list(graph.nodes):
        if node.target in rules and not compat.is_erased(node):
            apply(rules[node.target], node)
    remove_unused(graph)


def calls(node: Any, *targets: Any) -> bool:
    """True for a node that calls one of these overloads, and that a pass may rewrite."""
    return isinstance(node, fx.Node) and node.target in targets and not facts(node).pinned


def packet(node: Any) -> Any:
    """The operator that a node calls, without its overload. None for anything else."""
    return getattr(node.target, "overloadpacket", None) if isinstance(node, fx.Node) else None


def label(node: fx.Node) -> str:
    return packet(node).__name__ if packet(node) is not None else facts(node).label


def layer_path(prefix: str, node: fx.Node) -> str:
    return ".".join(filter(None, [prefix, facts(node).layer]))


def is_ours(node: Any) -> bool:
    return isinstance(node, fx.Node) and getattr(node.target, "namespace", None) == "torch_ext"


def has_tag(node: fx.Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def varies(node: fx.Node) -> bool:
    """True if constant arguments do not make its result a constant."""
    return facts(node).varies or has_tag(node, torch.Tag.nondeterministic_seeded)


def draws(node: fx.Node) -> bool:
    """Attention and recurrent layers draw random numbers only for dropout."""
    has_dropout = node.kwargs.get("dropout_p", node.kwargs.get("train", True))
    return has_tag(node, torch.Tag.nondeterministic_seeded) and bool(has_dropout)


def is_custom(node: fx.Node) -> bool:
    """Nothing says whether such an operator draws random numbers, or keeps state."""
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims", "torch_ext", "quantized_decomposed")


def may_refuse_values(name: str) -> bool:
    """True for the operators and functions that raise for some values, such as an index that is out of range."""
    return (
        re.match(
            r"_?(assert_async|linalg_|cholesky|inverse|embedding|index|gather|scatter|take|one_hot|multinomial)", name
        )
        is not None
    )


def is_size_query(node: fx.Node) -> bool:
    return node.target in (aten.sym_size.int, aten.sym_numel.default)


def readers(node: fx.Node) -> list[fx.Node]:
    """The users that need its values, and not just its size."""
    return [user for user in node.users if not is_size_query(user)]


def among(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return found


@functools.cache
def _written_by(target: Any) -> tuple[str, ...]:
    return tuple(each.name for each in compat.schema_of(target).arguments if each.is_write)


def written(node: fx.Node) -> list[fx.Node]:
    """The arguments that the node writes to."""
    if compat.schema_of(node.target) is None:
        return []
    names = [*_written_by(node.target)]
    if "running_mean" in node.kwargs and (node.kwargs.get("training") or node.kwargs.get("use_input_stats")):
        names += ["running_mean", "running_var"]  # the schemas of the norms do not say so
    return among([node.kwargs[name] for name in names])


def named_arguments(target: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For an operator, all arguments by name and in the schema's order, defaults included."""
    if compat.schema_of(target) is None:
        return args, kwargs
    defaults = _defaults_of(target)
    given = dict(zip(defaults, args, strict=False)) | kwargs
    return (), {name: given.get(name, default) for name, default in defaults.items()}


@functools.cache
def _defaults_of(target: Any) -> dict[str, Any]:
    return {argument.name: _default(argument) for argument in compat.schema_of(target).arguments}


def _default(argument: Any) -> Any:
    """A schema gives enumerations as integers."""
    value = argument.default_value
    if value is not None and "MemoryFormat" in str(argument.real_type):
        return (torch.contiguous_format, torch.preserve_format)[value]
    return value


def _is_default(argument: Any, value: Any) -> bool:
    """1.0 is not the default 1: it makes `arange` count in floats."""
    plain = not any(isinstance(item, Tensor | fx.Node) for item in (value if isinstance(value, list) else [value]))
    return argument.has_default_value() and plain and repr(value) == repr(_default(argument))


def call_arguments(node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `named_arguments`: as few arguments as will do, since each costs time in every call."""
    if compat.schema_of(node.target) is None:
        return list(node.args), dict(node.kwargs)
    schema, values = compat.schema_of(node.target).arguments, node.kwargs
    positional = [argument for argument in schema if not argument.kwarg_only]
    while positional and _is_default(positional[-1], values[positional[-1].name]):
        positional.pop()
    named = [each.name for each in schema if each.kwarg_only and not _is_default(each, values[each.name])]
    return [values[argument.name] for argument in positional], {name: values[name] for name in named}


def run(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    """Calls the node, with `values` for the nodes among its arguments."""
    if node.op == "get_attr":
        return facts(node).value
    args, kwargs = fx.map_arg(call_arguments(node), values.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def evaluate(graph: fx.Graph, inputs: Any, visit: Any = None) -> Any:
    """Runs a graph, and calls visit(node, values) once each node's value is there."""
    values: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    dying = last_reads(graph)
    for node in graph.nodes:
        if node.op == "output":
            return list(fx.map_arg(node.args[0], values.__getitem__))
        if node.op != "placeholder":
            values[node] = run(node, values)
        if visit is not None:
            visit(node, values)
        for source in dying[node]:
            del values[source]


def shape(node: Any) -> tuple[Any, ...]:
    return facts(node).shape if isinstance(node, fx.Node) else ()


def sizes(value: Any) -> tuple[Any, ...]:
    """Of a node or a constant."""
    return tuple(value.shape) if isinstance(value, Tensor) else shape(value)


def is_fixed(size: Any) -> bool:
    return not getattr(size, "free_symbols", None)


def has_sure_sizes(value: Any) -> bool:
    return not isinstance(value, fx.Node) or facts(value).sure_sizes


def has_fixed_size(value: Any, dim: int) -> bool:
    return has_sure_sizes(value) and is_fixed(sizes(value)[dim])


def dtype(node: Any) -> torch.dtype | None:
    return facts(node).dtype if isinstance(node, fx.Node) else None


def require_dtype(node: Any, *dtypes: torch.dtype) -> None:
    require(dtype(node) in dtypes, f"its dtype is {str(dtype(node)).removeprefix('torch.')}")


def has_sure_rank(node: Any) -> bool:
    return not isinstance(node, fx.Node) or facts(node).sure_rank


def has_sure_dtype(node: Any) -> bool:
    """True if no input can change it, or if a call that did would raise."""
    return isinstance(node, fx.Node) and facts(node).sure_dtype


def require_sure_rank(*nodes: Any) -> None:
    require(all(map(has_sure_rank, nodes)), "its rank depends on a size, through squeeze")


def arguments(node: Any) -> Any:
    """By name. Their types are the schema's, which a type checker cannot see."""
    return node.kwargs


def first_input(node: fx.Node) -> Any:
    first = next(iter(node.args or node.kwargs.values()), None)
    return next(iter(first), None) if is_ours(node) and isinstance(first, list) else first


def create(graph: fx.Graph, op: str, target: Any, args: Any, kwargs: Any, name: str | None = None) -> fx.Node:
    """Given the arguments, FX would search them for symbolic sizes, which takes as long as all the rest."""
    node = graph.create_node(op, target, name=name)
    compat.set_arguments(node, args, kwargs)
    return node


def add(like: fx.Node, target: Any, /, *args: Any, sizes: Any = None, **kwargs: Any) -> fx.Node:
    """A new node before `like`, with its description."""
    with like.graph.inserting_before(like):
        node = create(like.graph, "call_function", target, *named_arguments(target, args, kwargs))
    return describe(node, like, shape=shape(like) if sizes is None else tuple(sizes))


def add_helper(like: fx.Node, target: Any, /, *args: Any, sizes: Any, of: Any, **kwargs: Any) -> fx.Node:
    """The same for one that is no part of a layer's own work, such as a view. It has the dtype of `of`."""
    node, is_constant = add(like, target, *args, sizes=sizes, **kwargs), isinstance(of, Tensor)
    kind = {"dtype": of.dtype if is_constant else dtype(of), "sure_dtype": is_constant or has_sure_dtype(of)}
    return describe(
        node,
        node,
        **kind,
        sure_rank=has_sure_rank(of),
        sure_sizes=has_sure_sizes(of) and has_sure_sizes(like),
        multiply_adds=0,
        channels_last=False,
        fused=(),
        pinned=False,
        fence=False,
        shares_memory=False,
        varies=False,
        left="",
    )


def add_number(before: fx.Node, target: Any, *args: Any) -> fx.Node:
    """An integer that Python computes."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, *named_arguments(target, args, {}))
    facts(node).python_type, facts(node).sure_dtype = int, True
    return node


def size_of(before: fx.Node, value: Any, dim: int) -> Any:
    if isinstance(value, Tensor):
        return value.size(dim)
    size = add_number(before, aten.sym_size.int, value, dim % len(shape(value)))
    facts(size).expression = shape(value)[dim] if has_sure_sizes(value) else None
    return size


def is_number(node: fx.Node) -> bool:
    return facts(node).python_type in (int, float, bool)


def copy_without_meta(graph: fx.Graph, node: fx.Node, counterpart: Callable[[fx.Node], Any]) -> fx.Node:
    args, kwargs = fx.map_arg((node.args, node.kwargs), counterpart)
    return create(graph, node.op, node.target, args, kwargs, node.name)


def copy_into(graph: fx.Graph, node: fx.Node, counterpart: Callable[[fx.Node], Any]) -> fx.Node:
    return describe(copy_without_meta(graph, node, counterpart), node)


def update(node: fx.Node, /, **changes: Any) -> None:
    compat.set_arguments(node, node.args, {**node.kwargs, **changes})


def substitute(user: fx.Node, replacements: Mapping[fx.Node, Any]) -> None:
    compat.set_arguments(user, *fx.map_arg((user.args, user.kwargs), lambda node: replacements.get(node, node)))


def replace(node: fx.Node, value: Any) -> None:
    """Erases the node, and gives its users `value`: a node or a constant."""
    for user in list(node.users):
        substitute(user, {node: value})
    node.graph.erase_node(node)


def copy_of(graph: fx.Graph) -> fx.Graph:
    result, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        copies[node] = copy_into(result, node, copies.__getitem__)
    return result


def last_reads(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """For each node, the values that nothing reads after it."""
    last_reader = {source: node for node in graph.nodes for source in node.all_input_nodes}
    return {node: [source for source in node.all_input_nodes if last_reader[source] is node] for node in graph.nodes}


def has_effect(node: fx.Node) -> bool:
    """PyTorch's own test misses operators without a result, and the statistics that norms write."""
    schema = compat.schema_of(node.target)
    is_impure = schema is not None and (not schema.returns or node.is_impure() or bool(written(node)))
    return is_impure or facts(node).varies


def remove_unused(graph: fx.Graph) -> None:
    """FX's own function asks every node for its effects, which took a quarter of the passes' time."""
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output") and not has_effect(node):
            graph.erase_node(node)


def map_constants(node: fx.Node, function: Callable[[str, Tensor], Any]) -> None:
    """Replaces each tensor among the arguments with function(the argument's name, the tensor)."""

    def mapped(name: str, value: Any) -> Any:
        return fx.node.map_aggregate(value, lambda leaf: function(name, leaf) if isinstance(leaf, Tensor) else leaf)

    compat.set_arguments(node, mapped("constant", node.args), {key: mapped(key, x) for key, x in node.kwargs.items()})


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return found
