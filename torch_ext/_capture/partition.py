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
from torch_ext._capture.copying import independent_copy, is_copyable, is_lazy
from torch_ext._capture.errors import NotCapturable
from torch_ext._capture.observe import agree, check_repeatable, cloned, observe, run_example
from torch_ext._capture.probes import probe
from torch_ext._capture.progress import showing_progress
from torch_ext._capture.seeding import evaluate_seeded
from torch_ext._capture.state import Snapshot
from torch_ext._passes import aliases, nodes, report
from torch_ext._passes.fake_quantization import FAKE
from torch_ext._passes.isolate import WRITTEN, own
from torch_ext._passes.join import joined
from torch_ext._passes.pipeline import run_passes
from torch_ext._passes.precision import Precision, set_precision
from torch_ext._runtime.build import graph_module
from torch_ext._runtime.interface import Interface, with_slots
from torch_ext._runtime.migration import multiplies_for_each_sample
from torch_ext._runtime.modules import OptimizedPart, StructuredModule, keep_parts_from_torchscript
from torch_ext._runtime.original import Original

WORTH_A_GRAPH = (torch.nn.modules.conv._ConvNd, torch.nn.Linear, torch.nn.MaxPool2d)


def materialize(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A lazy module draws its parameters in its first call. A copy would draw others."""
    if any(map(is_lazy, model.modules())):
        with torch.no_grad():
            model(*cloned(args), **cloned(kwargs))


def check_model(model: Any, action: str, will_run: bool = True) -> None:
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TypeError(f"{action}: the model is already TorchScript. Pass the eager model, and script the result.")
    if not isinstance(model, Module):
        raise TypeError(f"{action}: the model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules() if will_run else ():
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


def _reproduces(raw: Capture, part: Capture, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any) -> bool:
    try:
        result = run_example(StructuredModule(graph_module(part), part.interface), args, kwargs)
    except NotCapturable:
        raise
    except (RuntimeError, IndexError):  # what held for the doubled example need not hold for the real one
        return False
    if agree(result, expected):
        return True
    # A fake quantizer turns our last bit into a whole step. PyTorch's kernels must then show that the capture is right.
    if not any(node.target is FAKE for node in part.graph.nodes) or not agree(result, expected, 0.2):
        return False
    return agree(evaluate_seeded(raw.graph, cloned(raw.interface.tensors(args, kwargs))), with_slots(expected)[1])


def rewrite(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], fix_batch: bool = False) -> Capture:
    interface = Interface(module, args, kwargs)
    expected, trace = check_repeatable(module, args, kwargs)
    interface.catches_errors, before = trace.catches_errors, Snapshot(module)
    interface.outputs = with_slots(expected)[0]
    given = interface.tensors(args, kwargs)
    fixed = {(index, 0) for index, x in enumerate(given) if fix_batch and x.shape[:1] == (1,)}
    while True:
        for raw in capture(module, interface, given, fixed, trace):
            part = dataclasses.replace(raw, graph=nodes.copy_of(raw.graph))
            run_passes(part.graph)
            if _reproduces(raw, part, args, kwargs, expected):
                break
        unsound = probe(module, raw, given, _copies_that_matter(raw.graph, part.graph))
        if variable := before.first_change():
            raise NotCapturable(f"it changes '{variable}' in forward, for other inputs than the example")
        if not unsound:
            return part
        fixed |= unsound


def _may_refuse_a_size(part: Capture) -> bool:
    """One fixed size of a float input is taken for its channels, which the model itself insists on."""
    for sizes, (dtype, _) in zip(part.rules.fixed, part.interface.kinds, strict=True):
        fixed = [dim for dim, size in enumerate(sizes) if size >= 0]
        if len(fixed) > dtype.is_floating_point or 0 in fixed:
            return True
    return bool(part.rules.margins)


@dataclass
class Partition:
    model: Module  # a copy of the user's
    keeps_original: bool
    parts: dict[str, Capture] = field(default_factory=dict)  # by path; "" is the whole model
    example: Any = None  # if format version 1 may have made another graph of it, with a fixed batch
    notes: list[str] = field(default_factory=list)
    eager_layers: report.Work = field(default_factory=report.Work)  # those that are in no part
    precision: Precision = "float32"  # of the original, where that is kept

    def set_precision(self, precision: str) -> None:
        self.precision = precision
        for part in self.parts.values():
            set_precision(part.graph, precision)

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
            has_options = len(part.interface.signature.parameters) > len(part.interface.names)
            needs_original = self.keeps_original and (
                has_options or part.interface.catches_errors or _may_refuse_a_size(part) or self.example is not None
            )
            if has_options or needs_original:
                vars(result)["_interface"] = part.interface
            if needs_original:
                original = Original(part.model, list(result.buffers()), self.example, self.precision, part.trace)
                for module in result.modules():
                    vars(module)["_original"] = original
        else:
            result = independent_copy(self.model)
            replacements = {
                result.get_submodule(name): OptimizedPart(
                    StructuredModule(build(name, part), part.interface), result.get_submodule(name), part.trace
                )
                for name, part in self.parts.items()
            }
            for parent in list(result.modules()):
                for key, child in list(parent._modules.items()):
                    if child in replacements:
                        parent._modules[key] = replacements[child]
            keep_parts_from_torchscript(result)
        lines, work = list(self.notes), copy.deepcopy(self.eager_layers)
        for name, part in self.parts.items():
            graph = joined(part.graph)
            lines += report.describe(name, graph, part.accepts, name)
            work.add(report.work_of(graph))
        vars(result).update(report="\n".join(lines), _report_headline=work.headline())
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
        for name in ("device", "dtype"):  # often properties
            if isinstance(value := getattr(self.model, name, None), torch.device | torch.dtype):
                vars(result)[name] = value
        public = (name for name in dir(self.model) if not name.startswith("_") and not hasattr(result, name))
        vars(result)["_lost"] = frozenset(public)


def partition(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any], keeps_original: bool = False) -> Partition:
    with showing_progress(type(model).__name__):
        return _partition(model, args, kwargs, keeps_original)


def _partition(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any], keeps_original: bool) -> Partition:
    result = Partition(independent_copy(model), keeps_original)
    seen = observe(model, args, kwargs, record_calls=False)

    def try_whole(name: str, module: Module, call: Any) -> bool:
        try:
            for owner, obstacle in seen.obstacles.items():
                if not name or f"{owner}.".startswith(f"{name}."):
                    raise NotCapturable(f"{repr(owner) if owner != name else 'it'} {obstacle}")
            # Export runs the module's Python, so it gets a copy that may be changed.
            spare = independent_copy(module)
            part = rewrite(spare, *call)
            if part.rules.had_fixed_batch and multiplies_for_each_sample(part.graph):
                if name or not keeps_original:  # then nothing could rebuild it for an old state_dict
                    part = rewrite(spare, call[0], call[1], fix_batch=True)
                else:
                    result.example = cloned(call)
        except NotCapturable as error:
            result.notes.append(f"{name or 'The model'} stays in Python: {error}.")
            result.eager_layers.add_layer(module, str(error), seen.multiply_adds.get(name, 0))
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
            warnings.warn(f"torch_ext: nothing could be optimized. {result.notes[0]}", stacklevel=4)
    return result
