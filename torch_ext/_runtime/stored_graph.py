"""A module's graph as JSON, which pickles and `state_dict`s hold beside the weights. docs/programs.md describes it."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext import _torch_compat as compat
from torch_ext._fx import nodes
from torch_ext._fx.errors import NotCapturable
from torch_ext._fx.facts import facts
from torch_ext._ir.format import FORMAT_VERSION, check_version
from torch_ext._passes.isolate import own
from torch_ext._runtime.buffers import Buffer, with_buffers
from torch_ext._runtime.checks import InputChecks
from torch_ext._runtime.emit import ENUMERATIONS, TEMPLATES

FUNCTIONS = {each.__name__: each for each in (*TEMPLATES, own) if compat.schema_of(each) is None}


def _encoded(value: Any, numbers: dict[fx.Node, int]) -> Any:
    if isinstance(value, list | tuple):
        return [_encoded(item, numbers) for item in value]
    if isinstance(value, fx.Node):
        return {"node": numbers[value]}
    if isinstance(value, Buffer):
        return {"buffer": value.index}
    if isinstance(value, ENUMERATIONS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if not isinstance(value, int | float | str | None):
        raise NotCapturable(f"forward passes a {type(value).__name__} to an operator")
    return value


def _decoded(value: Any, made: list[fx.Node], buffers: list[Buffer]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, made, buffers) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    tables: dict[str, Any] = {"node": made, "buffer": buffers, "torch": vars(torch)}
    return (
        complex(*content) if kind == "complex" else torch.device(content) if kind == "device" else tables[kind][content]
    )


def _record(node: fx.Node, numbers: dict[fx.Node, int]) -> dict[str, Any]:
    is_operator = nodes.packet(node) is not None
    name = (
        node.op
        if node.op != "call_function"
        else str(node.target)
        if is_operator
        else getattr(node.target, "__name__", "")
    )
    if node.op == "call_function" and not is_operator and FUNCTIONS.get(name) is not node.target:
        raise NotCapturable(f"forward calls {name or node.target} on a size")
    args, kwargs = nodes.call_arguments(node)
    record = {
        "target": name,
        "args": _encoded(args, numbers),
        "kwargs": {key: _encoded(value, numbers) for key, value in kwargs.items()},
        "dtype": _encoded(nodes.dtype(node), numbers),
        "rank": len(nodes.shape(node)),
        "rank_varies": not nodes.has_sure_rank(node),
        "is_integer": facts(node).python_type is int,
        "shares_memory": facts(node).shares_memory,
    }
    return {key: value for key, value in record.items() if value}


def _target(name: str) -> Any:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


@dataclass(frozen=True)
class StoredGraph:
    architecture: str  # a digest of the names and sizes of the model's parameters
    quantized: bool
    checks: InputChecks
    buffers: dict[str, Any]  # for each name, its dtype, its sizes, and whether it is dense
    nodes: list[dict[str, Any]]

    def text(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **vars(self), "checks": dataclasses.asdict(self.checks)})

    def signature(self) -> tuple[Any, ...]:
        """Graphs that agree in this can stand for each other."""
        return self.architecture, self.quantized, len(self.checks.names), len(self.nodes[-1]["args"][0])

    def graph(self) -> fx.Graph:
        if not all(name.isidentifier() or not name.isascii() for name in self.buffers):
            raise ValueError("a buffer has no valid name")
        buffers = [Buffer(index, name, is_dense) for index, (name, (*_, is_dense)) in enumerate(self.buffers.items())]
        graph, made = fx.Graph(), list[fx.Node]()
        for record in self.nodes:
            name, args = record["target"], tuple(_decoded(record.get("args", []), made, buffers))
            kwargs = {key: _decoded(value, made, buffers) for key, value in record.get("kwargs", {}).items()}
            if name in ("placeholder", "output"):
                made.append(graph.create_node(name, name, args))
            else:
                made.append(graph.call_function(_target(name), *nodes.named_arguments(_target(name), args, kwargs)))
            known = facts(made[-1])
            known.dtype, known.shape = _decoded(record.get("dtype"), [], []), (None,) * record.get("rank", 0)
            known.sure_rank, known.shares_memory = "rank_varies" not in record, "shares_memory" in record
            known.python_type = int if "is_integer" in record else None
        return graph

    def empty_buffer(self, name: str, like: Tensor) -> Tensor:
        dtype, sizes, is_dense = self.buffers[name]
        return (
            torch.empty_like(like, dtype=getattr(torch, dtype))
            if is_dense and list(like.shape) == sizes
            else like.clone()
        )

    def check_operators(self, trusted: "StoredGraph") -> None:
        """A `state_dict` is data, so its graph may only compute."""
        known = {"placeholder", "output", *FUNCTIONS, *(record["target"] for record in trusted.nodes)}
        for name in {record["target"] for record in self.nodes} - known:
            is_kernel = name.startswith(("aten.", "torch_ext.")) and compat.has_kernel(_target(name).name())
            if not is_kernel or "from_file" in name or name.startswith("torch_ext._"):
                raise ValueError(f"it calls {name}")


def read_graph(text: str | bytes, what: str) -> StoredGraph:
    fields = json.loads(text)
    check_version(fields.pop("version"), what)
    return StoredGraph(**fields | {"checks": InputChecks(**fields["checks"])})


def stored(
    finished: fx.Graph, checks: InputChecks, architecture: str, quantized: bool
) -> tuple[StoredGraph, dict[str, Tensor]]:
    graph, tensors = with_buffers(finished, to_be_saved=True)
    numbers = {node: index for index, node in enumerate(graph.nodes)}
    buffers = {
        name: [str(x.dtype).removeprefix("torch."), list(x.shape), x.layout == torch.strided]
        for name, x in tensors.items()
    }
    return StoredGraph(
        architecture, quantized, checks, buffers, [_record(node, numbers) for node in graph.nodes]
    ), tensors
