"""The modules that `optimize` and `quantize` return. Pickles name `StructuredModule` and `module_from_graph`."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from torch_ext import _torch_compat as compat
from torch_ext._frontend.interface import Interface, filled
from torch_ext._fx.errors import first_line
from torch_ext._fx.layouts import tensors_in
from torch_ext._ir.format import FORMAT_VERSION, check_version
from torch_ext._runtime.emit import Emitter
from torch_ext._runtime.memo import Memo
from torch_ext._runtime.partitions import drop_int16
from torch_ext._runtime.source import function_from, functions_from, without_overloads
from torch_ext._runtime.stored_graph import StoredGraph, read_graph
from torch_ext._runtime.weights import KeepsPackedWeights, arm_barriers, arm_barriers_if_due
from torch_ext._runtime.whole import WholeModel

GRAPH_KEY = "_extra_state"


def entries_under(prefix: str, state: Any) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def as_tensor(text: str) -> Tensor:
    """Safetensors and `weights_only=True` both take that."""
    return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8).clone()


class Migration(Protocol):
    def __call__(self, entries: dict[str, Any], metadata: Any) -> dict[str, Tensor] | None:
        """The entries of an older `state_dict` in today's format, if they fit."""


class GeneratedModule(KeepsPackedWeights, WholeModel):
    """Runs generated source over buffers that hold plain weights. Each module has a class of its own."""

    # None of these is annotated `Any`, which TorchScript takes for `Final` on Python 3.10.
    _source: str  # of `_function`
    _function: Callable[..., Any]
    _eager_function: Callable[..., Any]

    @classmethod
    def subclass(cls, methods: str, function: str, eager_function: Callable[..., Any], **others: Any) -> Any:
        functions = {
            "_function": staticmethod(function_from(function)),
            "_eager_function": staticmethod(eager_function),
        }
        return type("OptimizedModule", (cls,), {**functions_from(methods), **functions, "_source": function, **others})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__
        if "_interface" not in self.__dict__:
            return call(*args, **kwargs)
        # `forward` takes only the tensors, for TorchScript's sake.
        if kwargs or len(args) != len(self._interface.names):
            return self._at_any_size(lambda *_, **__: call(*self._tensors(args, kwargs)), args, kwargs)
        return self._at_any_size(call, args, kwargs)

    def train(self, mode: bool = True) -> "GeneratedModule":
        return super().train(False)  # batch norm is folded, and dropout is gone

    def _run(self, *inputs: Any) -> Any:
        buffers = list(self._buffers.values())
        if torch.jit.is_tracing():  # a trace keeps sizes dynamic only inside TorchScript
            try:
                scripted = torch.jit.script(function_from(without_overloads(self._source)))
            except RuntimeError as error:  # it is stricter about types than Python
                raise RuntimeError("torch_ext: TorchScript cannot express this model; use torch.export") from error
            return scripted(buffers, *inputs)
        if torch.compiler.is_compiling() or compat.dispatch_modes() or compat.is_fx_tracing():
            return self._function(buffers, *inputs)
        arm_barriers_if_due()
        return self._eager_function(vars(self).get("_memo") or vars(self).setdefault("_memo", Memo()), buffers, *inputs)


class OptimizedModule(GeneratedModule):
    """Its `state_dict` holds its graph, and loading one makes it run that graph."""

    _definition: tuple[str, list[str], object, bool]  # the arguments of `module_from_graph`
    _migration: Migration | None = None
    _version = FORMAT_VERSION  # a state_dict records it

    def __reduce__(self) -> Any:
        return module_from_graph, self._definition, self.__dict__

    def get_extra_state(self) -> Tensor:
        return as_tensor(self._definition[0])

    def set_extra_state(self, state: Any) -> None:
        """By now the graph has been taken, since it decides which buffers there are."""

    def _load_own_state(self, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> None:
        check_version(version := metadata.get("version", 1), "state_dict")
        entries = entries_under(prefix, state)
        is_old = entries and GRAPH_KEY not in entries and version < FORMAT_VERSION
        if is_old and self._migration is not None and (migrated := self._migration(entries, metadata)):
            for name in entries:
                del state[prefix + name]
            entries = migrated
            state.update({prefix + name: value for name, value in entries.items()})
        if GRAPH_KEY in entries:
            self._take_graph(entries)
        elif entries.keys() >= self._buffers.keys():  # as TorchScript and export give them
            state[prefix + GRAPH_KEY] = None
        super()._load_own_state(state, prefix, metadata, *args, **kwargs)

    def _take_graph(self, entries: dict[str, Any]) -> None:
        text, *others = self._definition
        given, own = entries[GRAPH_KEY], read_graph(text, "module")
        if getattr(given, "dtype", None) != torch.uint8:
            raise RuntimeError(f"torch_ext: '{GRAPH_KEY}' holds the model's graph, and must stay a uint8 tensor")
        try:
            if (graph := read_graph(bytes(given.flatten().tolist()), "state_dict")) == own:
                return
            graph.check_operators(own)
            signature, other = graph.signature(), module_from_graph(graph.text(), *others)  # type: ignore[arg-type]
        except (ValueError, LookupError, TypeError, AttributeError, SyntaxError) as error:
            raise RuntimeError(
                f"torch_ext: the graph in this state_dict is damaged, or is another model's: {first_line(error)}"
            ) from error
        if signature != own.signature():
            raise RuntimeError(
                "torch_ext: this state_dict is another model's. Load it into a fresh result of the same call, "
                "optimize or quantize, on the same architecture."
            )
        if wrong := [
            name
            for name, (_, sizes, _) in graph.buffers.items()
            if getattr(entries.get(name), "shape", None) != tuple(sizes)
        ]:
            raise RuntimeError(
                f"torch_ext: this state_dict holds another graph, so it must be whole, but "
                f"'{wrong[0]}' is missing or has other sizes"
            )
        self.__class__ = type(other)
        self._buffers = {name: graph.empty_buffer(name, entries[name]) for name in graph.buffers}
        vars(self).update(_refitted=True, _memo=Memo())


def module_from_graph(text: str, names: list[str], outputs: Any, rounds: bool) -> OptimizedModule:
    """It has no buffers yet. `rounds` says whether it uses int16 where the graph allows that."""
    stored = read_graph(text, "pickle")
    graph = stored.graph()
    if not rounds:
        drop_int16(graph)
    emitter = Emitter(graph, stored.checks.lines())
    sources = emitter.methods(names, outputs), emitter.function(), emitter.eager_function()
    return OptimizedModule.subclass(*sources, _definition=(text, names, outputs, rounds))().eval()


def graph_module(graph: StoredGraph, buffers: dict[str, Tensor], interface: Interface, rounds: bool) -> OptimizedModule:
    module = module_from_graph(graph.text(), interface.names, interface.outputs, rounds)
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    arm_barriers(buffers.values())
    return module


class StructuredModule(WholeModel):
    """Gives a graph over tensors the model's own arguments and output classes. TorchScript gets the graph alone."""

    def __init__(self, graph: torch.nn.Module, interface: Interface) -> None:
        super().__init__()
        self.graph, self._interface, self.training = graph, interface, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._at_any_size(self._run, args, kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.graph(*self._tensors(args, kwargs))
        return filled(self._interface.outputs, tensors_in(result))

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return self.graph

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        """An exported module has a `graph` of its own, so export finds ours as `flat`. A state_dict keeps `graph`."""
        path = f"{prefix}." if prefix else ""
        for name, module in super().named_modules(memo, prefix, remove_duplicate):
            yield (f"{path}flat" if name == f"{path}graph" and "report" in vars(self) else name), module

    @property
    def flat(self) -> torch.nn.Module:
        return self.graph
