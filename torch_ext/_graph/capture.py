"""Records one module as a functional graph of operators, dynamic in batch and size."""

import contextlib
import io
import logging
import operator
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from torch_ext._graph import nodes
from torch_ext._graph.errors import NotCapturable, TooMuchArithmetic, first_line
from torch_ext._graph.guards import SizeLog, SizeRules, size_rules
from torch_ext._graph.interface import Interface, with_slots
from torch_ext._graph.substitute import RELABEL, RESTORED, Substitution

aten = torch.ops.aten
DROPOUTS = (aten.dropout, aten.dropout_, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
# Checks of what export assumed. The size rules replace them.
EXPORT_CHECKS = (aten._assert_scalar, aten._assert_tensor_metadata, aten.sym_constrain_range_for_size)


@dataclass
class Capture:
    graph: fx.Graph  # constants are plain tensors among the nodes' arguments
    interface: Interface
    rules: SizeRules
    output_orders: list[tuple[int, ...]]  # each output's dimensions, outermost in memory first


class _Flat(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, interface: Interface, log: SizeLog) -> None:
        super().__init__()
        self.model = model

        def run(tensors: tuple[Tensor, ...]) -> list[Tensor]:
            with log.watching(tensors), Substitution(log):
                return with_slots(interface.call(model, tensors))[1]

        self.run = run

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return self.run(tensors)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failed export prints pages of partial graph. The report gives its reason instead."""
    logger = logging.getLogger("torch")
    loggers = [
        logger,
        *(logging.getLogger(name) for name in logging.root.manager.loggerDict if name.startswith("torch.")),
    ]
    levels = [each.level for each in loggers]
    for each in loggers:
        each.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)


def _returns_alias(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _returns_alias(node.all_input_nodes[0])
    schema = getattr(node.target, "_schema", None)
    return schema is not None and any(value.alias_info is not None for value in schema.returns)


def _undo_simple_mutations(graph: fx.Graph) -> bool:
    """Turns `relu_` and the like into `relu` where nothing else can see the tensor. False if some mutation is left."""
    for node in list(graph.nodes):
        if nodes.packet(node) in DROPOUTS and not node.args[2]:
            nodes.replace(node, node.args[0])
        elif nodes.packet(node) in EXPORT_CHECKS:
            graph.erase_node(node)
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema is None or not schema.is_mutable:
            continue
        name, written = node.target.overloadpacket.__name__, node.args[0]
        functional = (
            getattr(getattr(aten, name[:-1], None), node.target._overloadname, None) if name.endswith("_") else None
        )
        if functional is None or (
            torch.Tag.pointwise not in (*functional.tags, *node.target.tags)
            and functional.overloadpacket not in nodes.ACTIVATIONS
        ):
            return False
        # Export makes later readers read the mutating node itself, so only aliases could tell the difference.
        others = [user for user in written.users if user is not node]
        if (
            written.op != "call_function"
            or _returns_alias(written)
            or any(user > node or _returns_alias(user) for user in others)
        ):
            return False
        if any(
            other.meta["val"].dtype != node.meta["val"].dtype
            for other in node.all_input_nodes
            if isinstance(other.meta.get("val"), Tensor)
        ):
            return False  # the functional form would promote
        node.target = functional
    return True


def _as_functional_graph(program: ExportedProgram, names: list[str]) -> fx.Graph:
    graph = fx.Graph()
    graph.output(graph.graph_copy(program.graph, {}))
    if not _undo_simple_mutations(graph):
        program = program.run_decompositions({})
        graph = program.graph
        _undo_simple_mutations(graph)
    for output in program.graph_signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT:
            what = "an input" if output.kind == OutputKind.USER_INPUT_MUTATION else f"'{output.target}'"
            raise NotCapturable(f"forward writes to {what}")

    result, values, unused_names = fx.Graph(), {}, iter(names)
    constants = {**program.state_dict, **program.constants}
    for node, spec in zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            values[node] = result.placeholder(next(unused_names))
            nodes.describe(values[node], node)
        else:
            values[node] = constants[spec.target].detach()
    for node in graph.nodes:
        if node.op == "output":
            result.output(list(fx.map_arg(node.args[0], values.__getitem__)))
        elif node.target is RELABEL:
            values[node] = values[node.args[0]]
            nodes.describe(values[node], node)
        elif node.op == "call_function" and not isinstance(node.target, torch._ops.HigherOrderOperator):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            target = RESTORED.get(node.target, node.target)
            values[node] = result.call_function(target, *nodes.named_arguments(target, args, kwargs))
            nodes.describe(values[node], node)
        elif node.op != "placeholder":
            raise NotCapturable("forward uses autocast, grad mode or control-flow operators")
    return result


def _export(
    model: torch.nn.Module, interface: Interface, given: list[Tensor], tensors: list[Tensor], dynamic: bool
) -> tuple[fx.Graph, SizeRules]:
    log = SizeLog()
    # Fresh tensors: export would treat one that is passed twice as one input, and guard on odd strides.
    examples = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)
    shapes = tuple({dim: Dim.AUTO for dim in range(x.dim()) if dynamic and x.size(dim) > 1} for x in examples)
    with _quietly():
        program = torch.export.export(_Flat(model, interface, log), examples, dynamic_shapes=(shapes,), strict=False)
        rules = size_rules(log, dict(zip(interface.names, given, strict=True)), examples)
        if rules is None:
            raise NotCapturable("forward branches on the batch size")
        return _as_functional_graph(program, interface.names), rules


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tuple(range(tensor.dim()))
    if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return (0, 2, 3, 1)
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]))


def capture(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Capture]:
    """Ever less general captures of a model that gave `result`. Raises NotCapturable after the last."""
    interface = Interface(model, args, kwargs)
    interface.outputs, outputs = with_slots(result)
    given = interface.tensors(args, kwargs)
    # Export fixes a size of 1, so a batch of one is captured as two.
    attempts = [(given, True), (given, False)]
    if given[0].shape[:1] == (1,):
        attempts.insert(0, ([torch.cat([x, x]) if x.shape[:1] == (1,) else x for x in given], True))
    reason = "its graph gave another result than the module itself"
    for tensors, dynamic in attempts:
        try:
            graph, rules = _export(model, interface, given, tensors, dynamic)
        except TooMuchArithmetic:
            raise
        except Exception as error:  # export fails with many types, the model's own among them
            if "data-dependent" in str(error) or "DataDependent" in type(error).__name__:
                raise NotCapturable("forward branches on the values of a tensor") from error
            reason = first_line(error)
        else:
            yield Capture(graph, interface, rules, [memory_order(output) for output in outputs])
    raise NotCapturable(reason)
