"""Writes a graph as the source of a `forward` that runs eagerly, and also scripts, traces and exports."""

import math
import operator
import re
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from torch_ext._graph import nodes
from torch_ext._graph.capture import Capture
from torch_ext._graph.errors import NotCapturable
from torch_ext._graph.interface import Slot
from torch_ext._graph.join import joined

aten = torch.ops.aten
TEMPLATES: dict[Any, str] = {
    aten.sym_size.int: "{}.size({})",
    aten.sym_numel.default: "{}.numel()",
    operator.getitem: "{}[{}]",
    operator.neg: "-{}",
    operator.pow: "{} ** {}",
    torch.sym_float: "{} * 1.0",
    torch.sym_max: "max({}, {})",
    torch.sym_min: "min({}, {})",
    torch.sym_not: "not {}",
    math.floor: "math.floor({})",
    math.ceil: "math.ceil({})",
    math.trunc: "int({})",
    torch.sym_int: "int({})",
} | {
    getattr(operator, name): f"{{}} {symbol} {{}}"
    for name, symbol in zip(
        ["add", "sub", "mul", "truediv", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"],
        ["+", "-", "*", "/", "//", "%", "==", "!=", "<", "<=", ">", ">=", "&", "|"],
        strict=True,
    )
}


def _function(header: str, lines: list[str]) -> str:
    return "".join([f"def forward({header}):\n", *(f"    {line}\n" for line in lines)])


class Emitter:
    """After `sources()`, `buffers` holds the constants that they name."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.buffers: dict[str, Tensor] = {}
        self._buffer_names: dict[int, str] = {}
        self._names: dict[fx.Node, str] = {}

    def sources(self) -> tuple[str, str]:
        """The method, and its body alone as a TorchScript function from buffers and inputs to a tuple."""
        self._steps(self.capture.graph)  # names the buffers, so that a state_dict does not depend on what is joined
        body = self._checks() + self._steps(joined(self.capture.graph))
        inputs = ", ".join(self.capture.interface.names)
        outputs = "".join(f"_output_{index}, " for index in range(len(self.capture.output_orders)))
        result = f"return {self._result(self.capture.interface.outputs)}"
        shortcut = [
            "if not torch.jit.is_scripting():",
            f"    if self._can_interpret({inputs}):",
            f"        ({outputs}) = self._interpret({inputs})",
            f"        {result}",
        ]
        unpack = [f"self_{name} = _buffers[{index}]" for index, name in enumerate(self.buffers)]
        flat_body = [re.sub(r"\bself\.", "self_", line) for line in body]
        program = _function(f"_buffers: List[Tensor], {inputs}", [*unpack, *flat_body, f"return ({outputs})"])
        return _function(f"self, {inputs}", [*shortcut, *body, result]), program

    def _checks(self) -> list[str]:
        rules = self.capture.rules
        lines: list[str] = []
        for name, sizes in zip(self.capture.interface.names, rules.fixed, strict=True):
            # Never empty: AOTInductor passes an empty list of sizes as None.
            margins = ", ".join(([] if lines else rules.margins) or ["0"])
            lines.append(f"torch.ops.torch_ext.check_sizes({name}, {sizes}, [{margins}], {rules.description!r})")
        return lines

    def _steps(self, graph: fx.Graph) -> list[str]:
        self._names = dict(zip(graph.find_nodes(op="placeholder"), self.capture.interface.names, strict=True))
        lines = []
        last_reads = nodes.last_reads(graph)
        for index, node in enumerate(graph.nodes):
            if node.op == "output":
                for number, (value, order) in enumerate(zip(node.args[0], self.capture.output_orders, strict=True)):
                    lines.append(f"_output_{number} = {self._in_layout(value, list(order))}")
            elif node.op == "call_function":
                self._names[node] = f"_{index}"
                lines.append(f"_{index} = {self._call(node)}" if node.users else self._call(node))
                # Freed at once, a buffer is still in cache when the next layer takes it.
                lines += [f"del {self._names[source]}" for source in last_reads[node] if source.op != "placeholder"]
        return lines

    def _call(self, node: fx.Node) -> str:
        args, kwargs = nodes.call_arguments(node.target, node.args, node.kwargs)
        labels = list(node.kwargs) or ["constant"] * len(args)
        prefix = re.sub(r"\W", "_", node.meta.get("layer") or "layer")
        parts = [self._value(value, f"{prefix}_{label}") for value, label in zip(args, labels, strict=False)]
        if node.target in TEMPLATES:
            return TEMPLATES[node.target].format(*(f"({part})" if part.startswith("-") else part for part in parts))
        if nodes.packet(node) is None:
            raise NotCapturable(f"forward calls {getattr(node.target, '__name__', node.target)} on a size")
        parts += [f"{name}={self._value(value, f'{prefix}_{name}')}" for name, value in kwargs.items()]
        return f"torch.ops.{nodes.packet(node)}({', '.join(parts)})"

    def _value(self, value: Any, label: str) -> str:
        if isinstance(value, fx.Node):
            return self._names[value]
        if isinstance(value, Tensor):
            return f"self.{self._buffer(value, label)}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._value(item, label) for item in value)}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else repr(value)

    def _buffer(self, tensor: Tensor, label: str) -> str:
        if id(tensor) not in self._buffer_names:
            name = label if label[0].isalpha() else f"layer_{label}"
            name = name if name not in self.buffers else f"{name}_{len(self.buffers)}"
            self._buffer_names[id(tensor)] = name
            # A view would carry its whole base into every saved file.
            owns_storage = tensor.untyped_storage().nbytes() == tensor.nbytes and not tensor.is_inference()
            self.buffers[name] = tensor.detach() if owns_storage else tensor.clone()
        return self._buffer_names[id(tensor)]

    def _in_layout(self, value: Any, order: list[int]) -> str:
        """An output, in the layout that the model gave it."""
        code = self._value(value, "output") + (".clone()" if isinstance(value, Tensor) else "")
        if order == sorted(order):
            return f"{code}.contiguous()"
        return f"{code}.permute({order}).contiguous().permute({[order.index(dim) for dim in sorted(order)]})"

    def _result(self, structure: Any) -> str:
        """Built-in containers, shaped like the model's output."""
        if isinstance(structure, Slot):
            return f"_output_{structure.index}"
        if isinstance(structure, dict):
            return "{" + ", ".join(f"{key!r}: {self._result(item)}" for key, item in structure.items()) + "}"
        if isinstance(structure, list):
            return "[" + ", ".join(map(self._result, structure)) + "]"
        if isinstance(structure, tuple) or not pytree.tree_is_leaf(structure):
            items = structure if isinstance(structure, tuple) else pytree.tree_leaves(structure)
            return "(" + "".join(f"{self._result(item)}, " for item in items) + ")"
        return self._value(structure, "output")
