"""Finds the largest parts of a model that can run as graphs, and puts the model together around them."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from torch_ext._graph import nodes, report
from torch_ext._graph.capture import Capture, capture
from torch_ext._graph.copying import independent_copy
from torch_ext._graph.emit import Emitter
from torch_ext._graph.errors import NotCapturable
from torch_ext._graph.fuse import fuse
from torch_ext._graph.lower import lower
from torch_ext._graph.modules import OptimizedPart, StructuredModule, module_from_source
from torch_ext._graph.observe import agree, observe, run_example
from torch_ext._graph.simplify import simplify

WORTH_A_GRAPH = (torch.nn.modules.conv._ConvNd, torch.nn.Linear, torch.nn.MaxPool2d)


def check_model(model: Any, action: str) -> None:
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TypeError(f"{action}: the model is already TorchScript. Pass the eager model, and script the result.")
    if not isinstance(model, Module):
        raise TypeError(f"{action}: the model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if module.training:
            raise ValueError(
                f"{action}: {repr(name) if name else 'the model'} is in training mode. Call model.eval() first."
            )
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if not tensor.is_cpu:
            raise ValueError(f"{action}: '{name}' is on {tensor.device}. Call model.cpu() first.")


def graph_module(part: Capture) -> Module:
    emitter = Emitter(part)
    module = module_from_source(*emitter.sources())
    for name, tensor in emitter.buffers.items():
        module.register_buffer(name, tensor)
    return module


def rewrite(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any) -> Capture:
    for part in capture(module, args, kwargs, expected):
        simplify(part.graph)
        lower(part.graph)
        fuse(part.graph)
        try:
            if agree(run_example(StructuredModule(graph_module(part), part.interface), args, kwargs), expected):
                return part
        except NotCapturable:
            raise
        except (RuntimeError, IndexError):  # what held for the doubled example need not hold for the real one
            continue
    raise AssertionError("capture() ends by raising")


@dataclass
class Partition:
    model: Module  # a copy of the user's
    parts: dict[str, Capture] = field(default_factory=dict)  # by path; "" is the whole model
    notes: list[str] = field(default_factory=list)

    def assemble(
        self, build: Callable[[str, Capture], Module] = lambda _, part: graph_module(part), plain: bool = True
    ) -> Module:
        """With `plain`, a graph that can stand for the whole model gets no wrapper."""
        if "" in self.parts:
            part = self.parts[""]
            result = (
                build("", part)
                if plain and part.interface.is_plain
                else StructuredModule(build("", part), part.interface)
            )
            self._copy_attributes(result)
        else:
            result = independent_copy(self.model)
            replacements = {
                result.get_submodule(name): OptimizedPart(
                    StructuredModule(build(name, part), part.interface), result.get_submodule(name)
                )
                for name, part in self.parts.items()
            }
            for parent in list(result.modules()):
                for key, child in list(parent._modules.items()):
                    if child in replacements:
                        parent._modules[key] = replacements[child]
        lines = [line for name, part in self.parts.items() for line in report.describe(name, part)]
        vars(result)["report"] = "\n".join([*self.notes, *lines])
        return result

    def _copy_attributes(self, result: Module) -> None:
        """Such as a Hugging Face `config`, or timm's `pretrained_cfg`."""
        for name, value in vars(self.model).items():
            if (
                not name.startswith("_")
                and not hasattr(result, name)
                and not callable(value)
                and not isinstance(value, torch.Tensor)
            ):
                vars(result)[name] = copy.copy(value)


def partition(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Partition:
    result = Partition(independent_copy(model))
    seen = observe(model, args, kwargs, record_calls=False)

    def try_whole(name: str, module: Module, call: Any) -> bool:
        try:
            for owner, obstacle in seen.obstacles.items():
                if not name or f"{owner}.".startswith(f"{name}."):
                    raise NotCapturable(f"{repr(owner) if owner != name else 'it'} {obstacle}")
            # Export runs the module's Python, so it gets a copy that may be changed.
            probe = independent_copy(module)
            part = rewrite(probe, call[0], call[1], run_example(probe, *call) if name else seen.result)
        except NotCapturable as error:
            result.notes.append(f"{name or 'The model'} stays in Python: {error}.")
            return False
        if not name or any(map(nodes.is_ours, part.graph.nodes)):
            result.parts[name] = part
        return True

    def descend(prefix: str, module: Module) -> None:
        for key, child in module.named_children():
            if any(isinstance(each, WORTH_A_GRAPH) for each in child.modules()):
                name = prefix + key
                if name not in seen.calls or not try_whole(name, child, seen.calls[name]):
                    descend(f"{name}.", child)

    if not try_whole("", result.model, (args, kwargs)):
        seen = observe(model, args, kwargs, record_calls=True)
        descend("", result.model)
        if not result.parts:
            warnings.warn(f"torch_ext: nothing could be optimized. {result.notes[0]}", stacklevel=3)
    return result
