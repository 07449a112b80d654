"""The `torch.compile` backend: `torch.compile(model, backend="torch_ext")`.

Dynamo passes parameters as inputs, but folding needs them as constants. So each graph is optimized for the
parameters that it is called with, and again if they change.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdRef

from torch_ext._graph.errors import NotCapturable
from torch_ext._graph.modules import OptimizedPart, StructuredModule
from torch_ext._graph.observe import run_example
from torch_ext._graph.partition import graph_module, rewrite

# Modules of one class share a graph, each with its own parameters.
MOST_PARAMETER_SETS = 64


class _Bound(torch.nn.Module):
    """Dynamo's graph, with its parameters bound, and its symbolic sizes read from its tensors."""

    def __init__(
        self, graph: fx.GraphModule, values: tuple[Any, ...], constants: list[int], sizes: dict[int, tuple[int, int]]
    ) -> None:
        super().__init__()
        self.graph, self.constants, self.sizes, self.count = graph, constants, sizes, len(values)
        for index in constants:
            self.register_buffer(f"constant_{index}", values[index].detach())

    def forward(self, *inputs: Any) -> Any:
        values = {index: getattr(self, f"constant_{index}") for index in self.constants}
        values |= zip(
            (index for index in range(self.count) if index not in values and index not in self.sizes),
            inputs,
            strict=True,
        )
        values |= {index: values[tensor].size(dim) for index, (tensor, dim) in self.sizes.items()}
        return self.graph(*(values[index] for index in range(self.count)))


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def compile_graph(graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    placeholders = graph.graph.find_nodes(op="placeholder")
    sources = [str(getattr(node.meta.get("grapharg"), "source", "")) for node in placeholders]
    constants = [
        index
        for index, (value, source) in enumerate(zip(examples, sources, strict=True))
        if isinstance(value, torch.nn.Parameter) or (isinstance(value, Tensor) and "'_buffers'" in source)
    ]
    symbolic = [node.meta.get("example_value") for node in placeholders]
    shapes: dict[int, Any] = {index: value.shape for index, value in enumerate(symbolic) if isinstance(value, Tensor)}
    dimensions = {
        size.node.expr: (index, dim)
        for index, shape in shapes.items()
        for dim, size in enumerate(shape)
        if isinstance(size, torch.SymInt)
    }
    sizes = {
        index: dimensions[value.node.expr]
        for index, value in enumerate(symbolic)
        if isinstance(value, torch.SymInt) and value.node.expr in dimensions
    }
    variable = [index for index in range(len(examples)) if index not in constants and index not in sizes]
    optimized: OrderedDict[Any, tuple[Any, torch.nn.Module]] = OrderedDict()

    def build(values: tuple[Any, ...]) -> torch.nn.Module:
        bound, inputs = _Bound(graph, values, constants, sizes), tuple(values[index] for index in variable)
        try:
            with torch.inference_mode(False), torch.no_grad():
                probe = _Bound(
                    graph, tuple(v.clone() if isinstance(v, Tensor) else v for v in values), constants, sizes
                )
                part = rewrite(probe, inputs, {}, run_example(probe, inputs, {}))
                return OptimizedPart(StructuredModule(graph_module(part), part.interface), bound)
        except NotCapturable as error:
            warnings.warn(f"torch_ext: a graph stays in PyTorch: {error}", stacklevel=2)
            return bound

    def run(*values: Any) -> Any:
        key = tuple(WeakIdRef(values[index]) for index in constants)
        stamps = [_stamp(values[index]) for index in constants]
        if key not in optimized or (isinstance(optimized[key][1], OptimizedPart) and optimized[key][0] != stamps):
            optimized[key] = stamps, build(values)
            if len(optimized) > MOST_PARAMETER_SETS:
                optimized.popitem(last=False)
        with torch.no_grad():
            return optimized[key][1](*(values[index] for index in variable))

    return run
