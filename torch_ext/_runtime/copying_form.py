"""Finds the largest submodules of a model that can run as graphs, and puts the model together around them."""

import contextlib
import copy
import dataclasses
import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.nn import Module

from torch_ext import _torch_compat as compat
from torch_ext._frontend.copying import independent_copy, is_copyable, is_lazy, user_hooks
from torch_ext._frontend.export import Capture, capture
from torch_ext._frontend.interface import Interface, with_slots
from torch_ext._frontend.observe import agree, check_repeatable, cloned, observe, run_example
from torch_ext._frontend.own_hooks import with_its_own_hooks
from torch_ext._frontend.probes import probe
from torch_ext._frontend.progress import showing_progress
from torch_ext._frontend.seeding import evaluate_seeded, seeded
from torch_ext._frontend.size_caches import without_size_caches
from torch_ext._frontend.state import Snapshot
from torch_ext._fx import aliases, nodes
from torch_ext._fx.errors import NotCapturable
from torch_ext._fx.facts import facts
from torch_ext._passes.fake_quantization import FAKE
from torch_ext._passes.isolate import WRITTEN, own
from torch_ext._passes.pipeline import FOLDING, finished, run_passes
from torch_ext._passes.precision import Precision
from torch_ext._passes.widen import NARROW
from torch_ext._runtime import python_work, report
from torch_ext._runtime.checks import checks_of
from torch_ext._runtime.optimized import OptimizedModule, StructuredModule, graph_module
from torch_ext._runtime.original import Original
from torch_ext._runtime.stored_graph import stored
from torch_ext._runtime.submodules import OptimizedSubmodule, keep_submodules_from_torchscript

WORTH_A_GRAPH = (compat.ConvNd, torch.nn.Linear, torch.nn.MaxPool2d)


@dataclass
class Compiled:
    """One module that runs as a graph."""

    capture: Capture  # with its constants folded
    finished: fx.Graph
    architecture: str
    example: tuple[tuple[Any, ...], dict[str, Any]]
    quantized: bool = False
    is_prepared: bool = False  # the graph is of a copy that forgets its size caches, or that has installed its hooks

    def module(self, rounds: bool) -> OptimizedModule:
        graph, buffers = stored(self.finished, checks_of(self.capture), self.architecture, self.quantized)
        return graph_module(graph, buffers, self.capture.interface, rounds)


def _architecture(module: Module) -> str:
    sizes = [
        (name, tuple(x.shape))
        for name, x in module.named_parameters(remove_duplicate=False)
        if not torch.nn.parameter.is_lazy(x)
    ]
    return hashlib.sha256(repr(sorted(sizes)).encode()).hexdigest()[:16]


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
    pinned = {facts(node).origin for node in rewritten.nodes if facts(node).left == WRITTEN and node.target is not own}
    return {node for node in raw.nodes if nodes.packet(node) in aliases.MAY_COPY and facts(node).origin in pinned}


def _reproduces(raw: Capture, compiled: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any) -> bool:
    try:
        result = run_example(StructuredModule(compiled.module(rounds=False), raw.interface), args, kwargs)
    except NotCapturable:
        raise
    except (RuntimeError, IndexError):  # what held for the doubled example need not hold for the real one
        return False
    if agree(result, expected):
        return True
    # A fake quantizer turns our last bit into a whole step, and 16-bit floats round after each of PyTorch's operators.
    # PyTorch's kernels must then show that the capture is right.
    is_narrow = any(nodes.dtype(node) in NARROW for node in raw.graph.nodes)
    if not (is_narrow or any(node.target is FAKE for node in compiled.finished.nodes)) or not agree(
        result, expected, 0.2
    ):
        return False
    return agree(evaluate_seeded(raw.graph, cloned(raw.interface.tensors(args, kwargs))), with_slots(expected)[1])


def _check_autocast_cannot_reach(raw: Capture, finished: fx.Graph) -> None:
    """A graph has no blocks that turn the caller's autocast off. Our operators ignore it, but PyTorch's do not."""
    for node in finished.nodes:
        is_left = report.does_work(node) and not nodes.is_ours(node) and not nodes.has_tag(node, torch.Tag.pointwise)
        if is_left and facts(node).origin in raw.without_autocast:
            raise NotCapturable(f"it turns autocast off around {nodes.label(node)}, which PyTorch runs")


def compile_module(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Compiled:
    interface = Interface(module, args, kwargs)
    expected, trace = check_repeatable(module, args, kwargs)
    interface.catches_errors, before = trace.catches_errors, Snapshot(module)
    interface.outputs = with_slots(expected)[0]
    given, fixed = interface.tensors(args, kwargs), set[tuple[int, int]]()
    while True:
        for raw in capture(module, interface, given, fixed, trace):
            folded = run_passes(nodes.copy_of(raw.graph), until=FOLDING)
            compiled = Compiled(
                dataclasses.replace(raw, graph=folded),
                finished(folded, "float32"),
                _architecture(module),
                (args, kwargs),
            )
            if _reproduces(raw, compiled, args, kwargs, expected):
                break
        _check_autocast_cannot_reach(raw, compiled.finished)
        unsound = probe(module, raw, given, _copies_that_matter(raw.graph, compiled.finished))
        if variable := before.first_change():
            raise NotCapturable(f"it changes '{variable}' in forward, for other inputs than the example")
        if not unsound:
            return compiled
        fixed |= unsound


def _may_refuse_a_size(whole: Capture) -> bool:
    """One fixed size of a float input is taken for its channels, which the model itself insists on."""
    for sizes, (dtype, _) in zip(whole.rules.fixed, whole.interface.kinds, strict=True):
        fixed = [dim for dim, size in enumerate(sizes) if size >= 0]
        if len(fixed) > dtype.is_floating_point or 0 in fixed:
            return True
    return bool(whole.rules.margins)


@dataclass
class ModelCopy:
    model: Module  # a copy of the user's
    keeps_original: bool
    graphs: dict[str, Compiled] = field(default_factory=dict)  # by path; "" is the whole model
    notes: list[str] = field(default_factory=list)
    eager_layers: report.Work = field(default_factory=report.Work)  # those that are in no graph
    precision: Precision = "float32"  # of the original too, where that is kept
    fallback: str = "warn"
    example: Any = None  # its arguments

    def set_precision(self, precision: str) -> None:
        self.precision = precision
        for each in self.graphs.values() if precision == "int8" else ():
            each.finished, each.quantized = finished(each.capture.graph, precision), True

    def assemble(self, build: Callable[[str, Compiled], Module], plain: bool = True) -> Module:
        """With `plain`, a graph that can stand for the whole model gets no wrapper."""
        modules = {name: build(name, each) for name, each in self.graphs.items()}
        result = self._as_one_graph(modules[""], plain) if "" in modules else self._around(modules)
        lines, work = list(self.notes), copy.deepcopy(self.eager_layers)
        for name, each in self.graphs.items():
            lines += report.describe(name, each.finished, each.capture.accepts, self.precision != "float32", name)
            work.add(report.work_of(each.finished, name))
        if self.example is not None and "" not in modules:
            work.add(self._work_around_graphs(modules))
        if self.fallback == "error":
            work.refuse_layers()
            for module in result.modules():
                vars(module)["_refuses_fallbacks"] = True
        vars(result).update(report="\n".join(lines), _report_headline=work.headline())
        return result

    def _work_around_graphs(self, graphs: dict[str, Module]) -> report.Work:
        """In a call of a copy, with PyTorch's log turned off inside the submodules that are graphs."""
        model, (args, kwargs) = independent_copy(self.model), cloned(self.example)
        for name in graphs:
            module = model.get_submodule(name)
            vars(module)["forward"] = python_work.logging(False)(module.forward)
        for table, key in [each for module in model.modules() for each in user_hooks(module)]:
            del table[key]  # they would record the run
        with contextlib.suppress(Exception), seeded(), python_work.logging(True):  # the model may need its hooks
            model(*args, **kwargs)
        cause = self.notes[0].partition("stays in Python: ")[2].removesuffix(".") if self.notes else "it is no graph"
        return python_work.logged_work("", cause)

    def _as_one_graph(self, graph: Module, plain: bool) -> Module:
        whole = self.graphs[""].capture
        interface = whole.interface
        result = graph if plain and interface.is_plain else StructuredModule(graph, interface)
        self._copy_attributes(result)
        has_options = len(interface.signature.parameters) > len(interface.names)
        needs_original = self.keeps_original and (has_options or interface.catches_errors or _may_refuse_a_size(whole))
        if has_options or needs_original:
            vars(result)["_interface"] = interface
        if needs_original:
            original = Original(whole.model, list(result.buffers()), self.precision, whole.trace, self.fallback)
            for module in result.modules():
                vars(module)["_original"] = original
        return result

    def _around(self, graphs: dict[str, Module]) -> Module:
        result, replacements = independent_copy(self.model), {}
        for name, graph in graphs.items():
            original, captured = result.get_submodule(name), self.graphs[name].capture
            replacements[original] = OptimizedSubmodule(
                StructuredModule(graph, captured.interface), original, captured.trace
            )
        for parent in list(result.modules()):
            for key, child in list(parent._modules.items()):
                if child in replacements:
                    parent._modules[key] = replacements[child]
        keep_submodules_from_torchscript(result)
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


def _compile_prepared(model: Module, call: Any) -> Compiled | None:
    """For a model whose hooks or state stand in the way."""
    stateless = with_its_own_hooks(model, call)
    if stateless is None and not any(map(user_hooks, model.modules())):
        stateless = without_size_caches(model, call)
    try:
        compiled = None if stateless is None else compile_module(stateless, *call)
    except NotCapturable:
        return None
    if compiled is None or any(map(nodes.draws, compiled.capture.graph.nodes)):  # it may have kept random numbers
        return None
    return dataclasses.replace(compiled, is_prepared=True)


def copy_with_graphs(
    model: Module, args: tuple[Any, ...], kwargs: dict[str, Any], keeps_original: bool = False, only: Any = None
) -> ModelCopy:
    """`only` holds the paths of the modules that may become graphs, if not all may."""
    with showing_progress(type(model).__name__):
        return _copy_with_graphs(
            ModelCopy(independent_copy(model), keeps_original, example=(args, kwargs)), model, args, kwargs, only
        )


def _copy_with_graphs(
    result: ModelCopy, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any], only: Any
) -> ModelCopy:
    seen = observe(model, args, kwargs, record_calls=False)

    def compile_whole(name: str, module: Module, call: Any) -> Compiled:
        obstacles = {
            owner: why for owner, why in seen.obstacles.items() if not name or f"{owner}.".startswith(f"{name}.")
        }
        try:
            for owner, obstacle in obstacles.items():
                raise NotCapturable(f"{repr(owner) if owner != name else 'it'} {obstacle}")
            # Export runs the module's Python, so it gets a copy that may be changed.
            return compile_module(independent_copy(module), *call)
        except NotCapturable as error:
            may_be_prepared = " changes '" in str(error) or str(error).endswith(" has hooks")
            # The Python around a submodule may read what that has kept.
            if name or not may_be_prepared or (compiled := _compile_prepared(module, call)) is None:
                raise
            return compiled

    def try_whole(name: str, module: Module, call: Any) -> bool:
        if only is not None and name not in only:
            return False
        try:
            compiled = compile_whole(name, module, call)
        except NotCapturable as error:
            result.notes.append(f"{name or 'The model'} stays in Python: {error}.")
            count = seen.multiply_adds.get(name, 0)
            result.eager_layers.add_left(name, type(module).__name__, str(error), count, 0)
            return False
        if not name or any(map(nodes.is_ours, compiled.finished.nodes)):
            result.graphs[name] = compiled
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
        if not result.graphs:
            warnings.warn(f"torch_ext: nothing could be optimized. {result.notes[0]}", stacklevel=4)
    return result
