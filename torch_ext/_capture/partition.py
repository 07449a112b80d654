"""Finds the largest parts of a model that can run as graphs, and puts the model together around them."""

import copy
import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.nn import Module

from torch_ext._capture.capture import Capture, capture
from torch_ext._capture.copying import independent_copy, is_copyable
from torch_ext._capture.errors import NotCapturable
from torch_ext._capture.observe import agree, observe, run_example
from torch_ext._capture.probes import probe
from torch_ext._passes import aliases, nodes, report
from torch_ext._passes.isolate import WRITTEN, own
from torch_ext._passes.pipeline import run_passes
from torch_ext._runtime.build import graph_module
from torch_ext._runtime.interface import Interface, with_slots
from torch_ext._runtime.modules import OptimizedPart, StructuredModule, keep_parts_from_torchscript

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


def _copies_that_matter(raw: fx.Graph, rewritten: fx.Graph) -> set[fx.Node]:
    """The nodes of `raw` that return a view or a copy, as strides decide, where a write would tell which."""
    pinned = {
        node.meta.get("origin")
        for node in rewritten.nodes
        if node.meta.get("left") == WRITTEN and node.target is not own
    }
    return {node for node in raw.nodes if nodes.packet(node) in aliases.MAY_COPY and node.meta["origin"] in pinned}


def rewrite(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any) -> Capture:
    interface = Interface(module, args, kwargs)
    interface.outputs = with_slots(expected)[0]
    given = interface.tensors(args, kwargs)
    fixed: set[tuple[int, int]] = set()
    while True:
        for raw in capture(module, interface, given, fixed):
            part = dataclasses.replace(raw, graph=nodes.copy_of(raw.graph))
            run_passes(part.graph)
            try:
                result = run_example(StructuredModule(graph_module(part), interface), args, kwargs)
            except NotCapturable:
                raise
            except (RuntimeError, IndexError):  # what held for the doubled example need not hold for the real one
                continue
            if agree(result, expected):
                break
        if not (unsound := probe(module, raw, given, _copies_that_matter(raw.graph, part.graph))):
            return part
        fixed |= unsound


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
            keep_parts_from_torchscript(result)
        lines = [line for name, part in self.parts.items() for line in report.describe(name, part.graph, part.accepts)]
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
                and is_copyable(value)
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
            spare = independent_copy(module)
            part = rewrite(spare, call[0], call[1], run_example(spare, *call) if name else seen.result)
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
