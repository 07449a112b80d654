"""Writes a graph as Python source: a function for eager calls and export, and a method for TorchScript."""

import math
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from torch_ext._capture.errors import NotCapturable
from torch_ext._passes import nodes
from torch_ext._passes.activations import ARITHMETIC
from torch_ext._passes.isolate import own, owners_that_copy
from torch_ext._passes.join import joined
from torch_ext._passes.steps import engine_step
from torch_ext._runtime.interface import Slot, has_literal_keys
from torch_ext._runtime.memo import Memo
from torch_ext._runtime.modules import OptimizedModule, function_from, without_overloads
from torch_ext._runtime.sized import recall, with_recalls
from torch_ext._runtime.stretches import with_programs
from torch_ext._runtime.weights import forget_packings_when_freed

aten = torch.ops.aten
TEMPLATES: dict[Any, str] = {
    aten.sym_size.int: "{}.size({})",
    aten.sym_numel.default: "{}.numel()",
    operator.getitem: "{}[{}]",
    operator.neg: "-{}",
    operator.pos: "{}",
    operator.abs: "abs({})",
    operator.pow: "{} ** {}",
    torch.sym_float: "{} * 1.0",
    torch.sym_max: "max({}, {})",
    torch.sym_min: "min({}, {})",
    torch.sym_sum: "sum({})",
    torch.sym_ite: "{1} if {0} else {2}",
    torch.sym_not: "not {}",
    torch._sym_sqrt: "{} ** 0.5",  # type: ignore[attr-defined]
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
ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)
LITERALS: tuple[Any, ...] = (type(None), bool, int, float, complex, str, *ENUMERATIONS)


def buffer_prefix(node: fx.Node) -> str:
    return re.sub(r"\W", "_", node.meta.get("layer") or "layer")


def _function(header: str, lines: list[str], name: str = "forward") -> str:
    return "".join([f"def {name}({header}):\n", *(f"    {line}\n" for line in lines)])


def _guarded_from_torchscript(
    node: fx.Node, args: list[Any], parts: list[str], kwargs: dict[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """It reads True as 1, and drops `* 1` and `+ 0`, though they copy and may change the dtype."""
    if node.target in ARITHMETIC and isinstance(args[1], int) and args[1] in (0, 1) and nodes.shape(args[0]):
        return [parts[0], f"torch.tensor({parts[1]})", *parts[2:]], kwargs
    if node.target is aten.full.default and isinstance(args[1], bool):
        return parts, {**kwargs, "dtype": nodes.dtype(node)}
    return parts, kwargs


class Emitter:
    """`buffers` holds the constants that the source names. `checks` are lines that come first."""

    def __init__(self, graph: fx.Graph, checks: Any = ()) -> None:
        self.inputs = [f"input_{index}" for index in range(len(graph.find_nodes(op="placeholder")))]
        self.checks = list(checks)
        self.buffers: dict[str, Tensor] = {}
        self._buffer_names: dict[int, str] = {}
        self._positions: dict[str, int] = {}
        self._names: dict[fx.Node, str] = {}
        self._scripted = False
        self._steps(graph)  # names the buffers, so that a state_dict does not depend on what is joined
        self._graph = with_programs(joined(graph))
        literals = {id(value) for node in graph.nodes for value in node.meta.get("literals", ())}
        self.literals = [name for key, name in self._buffer_names.items() if key in literals]  # no weight affects these

    def function(self) -> str:
        """From a list of the buffers, and the inputs, to a tuple. It names each overload."""
        self._scripted = False
        body = [*self.checks, *self._steps(self._graph), f"return ({self._outputs()})"]
        return _function(", ".join(["_buffers: List[Tensor]", *self.inputs]), body)

    def remembering(self) -> str | None:
        """The same function for eager calls alone, with a Memo for its first argument, if there is anything to keep."""
        if (graph := with_recalls(self._graph)) is None:
            return None
        self._scripted, sources = False, []
        for index, node in enumerate(graph.find_nodes(op="call_function", target=recall)):
            sizes = [f"size_{n}" for n in range(len(node.args))]
            body = [*self._steps(node.meta["recipe"], sizes), "return _output_0"]
            used = sorted({int(each) for each in re.findall(r"_buffers\[(\d+)\]", "\n".join(body))})
            node.meta["call"] = f"_make_{index}, _buffers, {used}"
            sources.append(_function(", ".join(["_buffers", *sizes]), body, f"_make_{index}"))
        body = [*self.checks, *self._steps(graph), f"return ({self._outputs()})"]
        return "".join([*sources, _function(", ".join(["_memo", "_buffers", *self.inputs]), body)])

    def methods(self, names: list[str], outputs: Any) -> str:
        """`forward` returns built-in containers shaped like `outputs`.

        It only hands its arguments on, since the model's `names` for them could hide anything that the body uses.
        """
        self._scripted = True
        inputs, result = ", ".join(self.inputs), f"return {self._result(outputs)}"
        shortcut = [
            "if not torch.jit.is_scripting():",
            f"    ({self._outputs()}) = self._run({inputs})",
            f"    {result}",
        ]
        checks = [without_overloads(line) for line in self.checks]
        body, given = [*shortcut, *checks, *self._steps(self._graph), result], ", ".join(names)
        forward = _function(f"self, {given}", [f"return self._forward({given})"])
        return forward + _function(f"self, {inputs}", body, "_forward")

    def _outputs(self) -> str:
        return "".join(f"_output_{index}, " for index in range(len(self._graph.output_node().args[0])))  # type: ignore[arg-type]

    def _steps(self, graph: fx.Graph, inputs: list[str] | None = None) -> list[str]:
        names = self.inputs if inputs is None else inputs
        self._names = dict(zip(graph.find_nodes(op="placeholder"), names, strict=True))
        lines = []
        last_reads, copying = nodes.last_reads(graph), owners_that_copy(graph)
        for index, node in enumerate(graph.nodes):
            if node.op == "output":
                lines += [f"_output_{n} = {self._value(value, 'output')}" for n, value in enumerate(node.args[0])]
            elif node.op == "call_function":
                self._names[node] = f"_{index}"
                code = self._own(node, node in copying) if node.target is own else self._call(node)
                lines.append(f"_{index} = {code}" if node.users else code)
                # Freed at once, a buffer is still in cache when the next layer takes it.
                lines += [f"del {self._names[source]}" for source in last_reads[node] if source.op != "placeholder"]
        return lines

    def _call(self, node: fx.Node) -> str:
        if node.target is recall:
            return f"_memo({', '.join([node.meta['call'], *(self._value(size, 'size') for size in node.args)])})"
        args, kwargs = nodes.call_arguments(node)
        labels = list(node.kwargs) or ["constant"] * len(args)
        prefix = buffer_prefix(node)
        parts = [self._value(value, f"{prefix}_{label}") for value, label in zip(args, labels, strict=False)]
        if self._scripted:
            parts, kwargs = _guarded_from_torchscript(node, args, parts, kwargs)
        if node.target in TEMPLATES:
            return TEMPLATES[node.target].format(*(f"({part})" if part.startswith("-") else part for part in parts))
        if node.target is engine_step:  # only while buffers get their names
            return ", ".join(self._value(value, f"{prefix}_{name}") for name, value in kwargs.items())
        if nodes.packet(node) is None:
            raise NotCapturable(f"forward calls {getattr(node.target, '__name__', node.target)} on a size")
        # To TorchScript a dtype is an integer, so only its name keeps it from being taken for a size.
        named = next((index for index, value in enumerate(args) if isinstance(value, ENUMERATIONS)), len(args))
        parts[named:] = [f"{label}={part}" for label, part in zip(labels[named:], parts[named:], strict=False)]
        parts += [f"{name}={self._value(value, f'{prefix}_{name}')}" for name, value in kwargs.items()]
        return f"torch.ops.{nodes.packet(node) if self._scripted else node.target}({', '.join(parts)})"

    def _own(self, node: fx.Node, copies: bool) -> str:
        source, order = node.args
        code = self._value(source, "output")
        dense = "clone(memory_format=torch.contiguous_format)" if copies else "contiguous()"
        assert isinstance(order, list)
        if order == sorted(order):
            return f"{code}.{dense}"
        ordered = f"{code}.permute({order}).{dense}.permute({[order.index(dim) for dim in sorted(order)]})"
        # TorchScript takes the rank of any conv2d for 4, though its input may lack a batch.
        has_rank = f"{code}.unsqueeze(0).dim() == {len(order) + 1}"
        return ordered if nodes.has_sure_rank(node) else f"{ordered} if {has_rank} else {code}.{dense}"

    def _value(self, value: Any, label: str) -> str:
        if isinstance(value, fx.Node):
            return self._names[value]
        if isinstance(value, Tensor):
            name = self._buffer(value, label)
            if not self._scripted:
                return f"_buffers[{self._positions[name]}]"
            return f"self.{name}" if name.isascii() else f"getattr(self, {name!r})"
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._value(item, label) for item in value)}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if not isinstance(value, (torch.device, *LITERALS)):
            raise NotCapturable(f"forward passes a {type(value).__name__} to an operator")
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        kind: Any = next(each for each in type(value).__mro__ if each in LITERALS)
        return kind.__repr__(value)  # a subclass's own, such as an enumeration's, need not be source code

    def _buffer(self, tensor: Tensor, label: str) -> str:
        if id(tensor) not in self._buffer_names:
            name = label if label[0].isalpha() else f"layer_{label}"
            while name in self.buffers or hasattr(OptimizedModule, name):
                name = f"{name}_{len(self.buffers)}"
            self._buffer_names[id(tensor)], self._positions[name] = name, len(self.buffers)
            # A view would carry its whole base into every saved file.
            is_view = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() != tensor.nbytes
            self.buffers[name] = tensor.clone() if is_view or tensor.is_inference() else tensor.detach()
            forget_packings_when_freed(self.buffers[name])
        return self._buffer_names[id(tensor)]

    def _result(self, structure: Any) -> str:
        """Built-in containers, shaped like the model's output."""
        if isinstance(structure, Slot):
            return f"_output_{structure.index}"
        if isinstance(structure, dict) and has_literal_keys(structure):
            return "{" + ", ".join(f"{key!r}: {self._result(item)}" for key, item in structure.items()) + "}"
        if isinstance(structure, list):
            return "[" + ", ".join(map(self._result, structure)) + "]"
        if isinstance(structure, tuple) or not pytree.tree_is_leaf(structure):
            items = structure if isinstance(structure, tuple) else pytree.tree_leaves(structure)
            return "(" + "".join(f"{self._result(item)}, " for item in items) + ")"
        return self._value(structure, "output")


def eager_function(graph: fx.Graph) -> tuple[Callable[..., Any], list[Tensor]]:
    """A function for eager calls alone, and the buffers that it takes before the graph's inputs."""
    emitter = Emitter(graph)
    source = emitter.remembering()
    function = function_from(emitter.function()) if source is None else partial(function_from(source), Memo())
    return function, list(emitter.buffers.values())
