"""Records one module as a graph of ATen's operators, dynamic in batch and size."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental import proxy_tensor

from torch_ext import _torch_compat as compat
from torch_ext._frontend.graphs import AUTOCAST, plain_graph, without_identities
from torch_ext._frontend.guards import SizeLog, SizeRules, size_rules
from torch_ext._frontend.interface import Interface, with_slots
from torch_ext._frontend.observe import cloned
from torch_ext._frontend.padded_encoders import zero_padding_while_exporting
from torch_ext._frontend.process import quietly, replaced_here
from torch_ext._frontend.seeding import evaluate_seeded
from torch_ext._frontend.state import CallTrace, Snapshot
from torch_ext._frontend.substitute import SLICERS, Substitution, is_decomposition, symbolic_len
from torch_ext._fx import aliases, nodes
from torch_ext._fx.errors import NotCapturable, TooMuchArithmetic, first_line
from torch_ext._fx.facts import facts
from torch_ext._fx.layouts import storages


@dataclass
class Capture:
    model: torch.nn.Module  # the copy whose tensors the graph holds
    graph: fx.Graph
    interface: Interface
    rules: SizeRules
    trace: CallTrace
    without_autocast: set[str]  # the origins of the nodes for which the model turns it off
    dtypes: dict[int, list[torch.dtype]] = field(default_factory=dict)  # for the inputs that take only some
    layouts: dict[int, list[int]] = field(default_factory=dict)  # for the inputs that take only one order

    @property
    def accepts(self) -> str:
        names = self.interface.names
        dtypes = [
            f"{names[index]} of dtype {' or '.join(str(dtype).removeprefix('torch.') for dtype in dtypes)}"
            for index, dtypes in self.dtypes.items()
        ]
        layouts = [f"{names[index]} in the example's layout" for index in self.layouts]
        return ", ".join([self.rules.description, *dtypes, *layouts])


class _ChangesState(NotCapturable):
    """It did so for symbolic sizes, though not for the example's."""


class _Failed(Exception):
    """Export prints its partial graph for a RuntimeError."""


class _Flat(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, interface: Interface, log: SizeLog, trace: CallTrace) -> None:
        super().__init__()
        self.model = model

        def run(tensors: tuple[Tensor, ...]) -> list[Tensor]:
            before = Snapshot(model, trace)
            try:
                with log.watching(tensors), symbolic_len(model), zero_padding_while_exporting(model), Substitution(log):
                    outputs = with_slots(interface.call(model, tensors))[1]
            except NotCapturable:
                raise
            except RuntimeError as error:
                raise _Failed(
                    f"data-dependent: {error}" if "DataDependent" in type(error).__name__ else error
                ) from None
            finally:
                variable = before.undo_sizes()
            if variable:
                raise _ChangesState(f"it changes '{variable}' in forward")
            return outputs

        self.run = run

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return self.run(tensors)


def _layer_of(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].removeprefix("model").removeprefix(".") if paths else ""


def _inside_autocast_blocks(graph: fx.Graph) -> Iterator[fx.Node]:
    depth = 0
    for node in graph.nodes:
        depth += (node.target is compat.enter_autocast) - (node.target is compat.exit_autocast)
        if depth and node.target not in AUTOCAST:
            yield node


def _graph_of(program: ExportedProgram) -> tuple[fx.Graph, set[str]]:
    values = {**program.state_dict, **program.constants}
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    paths = {node: spec.target for node, spec in inputs if spec.kind != InputKind.USER_INPUT}
    graph, made = plain_graph(program.graph, {node: values[path] for node, path in paths.items()}, _layer_of)
    for node, path in paths.items():
        facts(made[node]).path, facts(made[node]).learned = path, path in program.state_dict
    without_autocast = {facts(made[node]).origin for node in _inside_autocast_blocks(program.graph)}
    return without_identities(graph), without_autocast


def _keeps_all(node: fx.Node) -> bool:
    """As the first index of x[:, 0] does."""
    bounds = [node.kwargs.get(name, "other") for name in ("start", "end", "step")]
    return bounds in ([0, sys.maxsize, 1], [None, None, 1])


def _doubt_sizes_behind_slices(graph: fx.Graph) -> None:
    for node in graph.nodes:
        source = nodes.first_input(node)
        if nodes.packet(node) is not None and nodes.label(node) in ("slice", *SLICERS) and not _keeps_all(node):
            dim = nodes.arguments(node).get("dim")
            sizes = [nodes.sizes(source)[dim]] if isinstance(dim, int) else nodes.sizes(source)
            facts(node).sure_sizes = all(map(nodes.is_fixed, sizes)) and node.all_input_nodes == [source]
        facts(node).sure_sizes &= all(map(nodes.has_sure_sizes, node.all_input_nodes))


def _note_memory(graph: fx.Graph, inputs: list[Tensor]) -> None:
    """Runs the graph as PyTorch would, to see how each value lies. Refuses writes that would outlast a call."""
    held: dict[int, tuple[str, Any]] = {}  # each value is kept, so that no other can take its address

    def visit(node: fx.Node, values: dict[fx.Node, Any]) -> None:
        aliases.note_memory(node, values)
        if node.op != "call_function":
            name = repr(facts(node).path) if node.op == "get_attr" else "an input"
            held.update(dict.fromkeys(storages(values[node]), (name, values[node])))
        for storage in storages([values[target] for target in nodes.written(node.next)]) & held.keys():
            raise NotCapturable(f"forward writes to {held[storage][0]}")

    evaluate_seeded(graph, cloned(inputs), visit)


@contextlib.contextmanager
def _without_needless_work() -> Iterator[None]:
    """Half of export's time. Symbolic sizes seldom meet the cache twice, and we read neither its guards nor layouts."""
    with (
        compat.dynamo_config.patch(fake_tensor_cache_enabled=False),
        mock.patch.object(
            compat.export_internals, "produce_guards_and_solve_constraints", lambda *_, **__: None, create=True
        ),
        mock.patch.object(proxy_tensor, compat.TENSOR_METADATA, lambda _: None, create=True),
    ):
        yield


@contextlib.contextmanager
def _without_leftover_hooks() -> Iterator[None]:
    """A failed export of older torch would leave one on every module, and it holds the model."""
    register: Any = getattr(compat.export_internals, name := "register_buffer_assignment_hook", None)
    with (
        contextlib.ExitStack() as hooks,
        replaced_here(compat.export_internals, name, lambda *args: hooks.enter_context(register(*args))),
    ):
        yield


def _export(
    flat: _Flat,
    names: list[str],
    given: list[Tensor],
    tensors: list[Tensor],
    free: set[tuple[int, int]],
    log: SizeLog,
) -> tuple[fx.Graph, SizeRules, set[str]]:
    # Fresh tensors: export would treat one that is passed twice as one input, and guard on odd strides.
    examples = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)
    shapes = tuple(
        {dim: Dim.AUTO for dim in range(x.dim()) if (index, dim) in free and x.size(dim) > 1}
        for index, x in enumerate(examples)
    )
    in_line = replaced_here(compat.autocast_pass, "replace_autocast_with_hop_pass", lambda *unchanged: unchanged)
    with quietly(), _without_needless_work(), _without_leftover_hooks(), in_line:
        program = torch.export.export(flat, examples, dynamic_shapes=(shapes,), strict=False)
        rules = size_rules(log, dict(zip(names, given, strict=True)), examples)
    if rules is None:
        raise NotCapturable("forward branches on the batch size")
    graph, without_autocast = _graph_of(program)
    if log.leaves_slices_free:
        _doubt_sizes_behind_slices(graph)
    return graph, rules, without_autocast


def _tensors_of(model: torch.nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        values = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
        yield from (value for value in values if isinstance(value, Tensor))


def _check_handlers_can_be_reached(graph: fx.Graph, log: SizeLog) -> None:
    """A call in which the graph raises is made again on the model itself."""
    names = [nodes.label(node) for node in graph.nodes if nodes.packet(node) is not None]
    if sum(map(is_decomposition, names)) < log.decompositions:  # export drops those whose results are unused
        raise NotCapturable("forward calls an operator only to see whether it raises")
    if any(map(nodes.may_refuse_values, names)) and any(map(nodes.draws, graph.nodes)):
        raise NotCapturable("forward draws random numbers, and catches what an operator may raise")


def doubled(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor]) if tensor.shape[:1] == (1,) else tensor


def _with_logs(attempts: list[Any]) -> Iterator[tuple[Any, SizeLog]]:
    """An attempt in which operators took their general paths is repeated with the example's."""
    for attempt in attempts:
        yield attempt, (log := SizeLog(general=True))
        if log.pretended:
            yield attempt, SizeLog(general=False)


def capture(
    model: torch.nn.Module, interface: Interface, given: list[Tensor], fixed: set[tuple[int, int]], trace: CallTrace
) -> Iterator[Capture]:
    """Ever less general captures, with these (input, dimension) pairs fixed. Raises NotCapturable after the last."""
    free = {(index, dim) for index, x in enumerate(given) for dim in range(x.dim())} - fixed
    # Export fixes a size of 1, so a batch of one is captured as two.
    attempts = [(given, free)]
    # Products with sparse tensors export only at fixed sizes. The parts around them can take any.
    if all(tensor.layout == torch.strided for tensor in _tensors_of(model)):
        attempts.append((given, set()))
    if given[0].shape[:1] == (1,) and (0, 0) in free:
        attempts.insert(0, ([doubled(x) for x in given], free))
    reason = "its graph gave another result than the module itself"
    for (tensors, dims), log in _with_logs(attempts):
        try:
            flat = _Flat(model, interface, log, trace)
            graph, rules, without_autocast = _export(flat, interface.names, given, tensors, dims, log)
        except (TooMuchArithmetic, _ChangesState):
            raise
        except Exception as error:  # export fails with many types, the model's own among them
            if "data-dependent" in str(error) or "DataDependent" in type(error).__name__:
                raise NotCapturable("forward branches on the values of a tensor") from error
            reason = first_line(error)
            continue
        if trace.catches_errors:
            _check_handlers_can_be_reached(graph, log)
        try:
            _note_memory(graph, tensors)
        except NotCapturable:
            raise
        except (RuntimeError, IndexError) as error:
            reason = first_line(error)
            continue
        yield Capture(model, graph, interface, rules, trace, without_autocast)
    raise NotCapturable(reason)
