"""Records a graph that Dynamo found as ATen's operators. Dynamo's guards cover all that it assumes."""

import contextlib
import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_ext import _torch_compat as compat
from torch_ext._frontend import bytecode
from torch_ext._frontend.differentiable import check_gradient, needs_gradient, why_not_repeatable
from torch_ext._frontend.dynamo_frame import TracedFrame
from torch_ext._frontend.fast_paths import DECOMPOSED
from torch_ext._frontend.free_sizes import FreeSizes
from torch_ext._frontend.graphs import AUTOCAST, plain_graph, turns_autocast_on, without_identities
from torch_ext._frontend.padded_encoders import zero_padding_in_graph
from torch_ext._frontend.process import for_inference, our_turn, quietly, replaced_here
from torch_ext._frontend.repeats import RepeatedFakes, RepeatedNodes, RepeatedSizes
from torch_ext._frontend.seeding import evaluate_seeded
from torch_ext._frontend.shape_only_ops import SHAPE_ONLY
from torch_ext._frontend.substitute import always_contiguous
from torch_ext._fx import aliases, nodes
from torch_ext._fx.errors import Mistraced, NotCapturable, first_line
from torch_ext._fx.facts import Memory, describe, facts
from torch_ext._fx.layouts import lies_in, memory_order, storages
from torch_ext._torch_compat import pytree

aten = torch.ops.aten
OPERATORS = (compat.OpOverload, compat.OpOverloadPacket)
# Dynamo's record of an argument would show its shape after the change.
RESHAPES_IN_PLACE = (
    *(each.__name__ for each in aliases.IN_PLACE_VIEWS),
    "resize_",
    "resize_as_",
    "set_",
    "as_strided_",
)
UNROLLED = (torch.gru, torch.rnn_tanh, torch.rnn_relu)  # over time, on fake tensors, which fixes the length


@dataclass
class Traced:
    graph: fx.Graph  # every argument is a placeholder
    weights: list[int]  # the arguments that may be taken as constants, for as long as their values last
    buffers: list[int]  # those of them that may turn out to be state
    final_grad_mode: bool | None  # if the graph sets one
    source: fx.Graph  # Dynamo's own, which PyTorch runs for a gradient
    accepts: str  # in words
    has_gradient: bool  # gradients were on
    inputs_need_gradient: list[bool]
    outputs_need_gradient: list[bool]
    is_repeatable: bool  # a second run would change nothing
    constants: dict[str, Any]  # that `source` reads
    caches: list[int]  # the arguments that it only appends to, and whose outer strides therefore do not matter

    @functools.cached_property
    def in_pytorch(self) -> Callable[..., Any]:
        return fx.GraphModule(self.constants, self.source).forward

    def bound(self, values: dict[int, Tensor]) -> fx.Graph:
        """A copy in which these arguments are constants."""
        graph = nodes.copy_of(self.graph)
        for index, node in enumerate(graph.find_nodes(op="placeholder")):
            if index in values:
                with graph.inserting_after(node):
                    constant = graph.create_node("get_attr", "constant")
                describe(constant, node, value=values[index].detach())
                nodes.replace(node, constant)
        return graph


def _layer_of(node: fx.Node) -> str:
    """Dynamo spells a path as code, such as L['self']._modules['layer1'].conv."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = re.sub(r"\._compiled_call_impl\.module\(\)", "", paths[-1]) if paths else ""
    words = re.findall(r"\w+", path)[2:]
    return ".".join(word for word in words if word not in ("_modules", "__dict__", "getattr", "L"))


def _described(module: fx.GraphModule) -> str:
    """The sizes of the arguments that are no weights."""
    sizes = [
        f"[{', '.join('any' if isinstance(size, torch.SymInt) else str(size) for size in value.shape)}]"
        for node in module.graph.find_nodes(op="placeholder")
        if isinstance(value := node.meta["example_value"], Tensor) and not node.name.startswith("l_module_")
    ]
    return f"inputs of size {', '.join(dict.fromkeys(sizes))}"


def _without_unrolling(target: Any, args: Any, kwargs: Any) -> Any:
    """None for any other call. A shape-only operator's result cannot say whether it needs a gradient."""
    is_unrolled = any(target is each for each in UNROLLED) and not kwargs and not torch.is_grad_enabled()
    return SHAPE_ONLY[target](*args) if is_unrolled else None


def _run_fake(sizes: FreeSizes, repeats: Any, target: Any, args: Any, kwargs: Any, call: Callable[..., Any]) -> Any:
    if any(isinstance(each, torch.SymBool) for each in nodes.leaves((args, kwargs))):
        with sizes.answering(None):  # the model's Python has asked this
            if not (args and isinstance(args[0], Tensor)):
                return call(args, kwargs)
            args, kwargs = pytree.tree_map_only(torch.SymBool, bool, (args, kwargs))  # a flag, such as `is_causal`

    def run() -> Any:
        if target in DECOMPOSED and not kwargs:  # older torch cannot run these on fakes
            return DECOMPOSED[target](*args)
        return _without_unrolling(target, args, kwargs) or call(args, kwargs)

    return repeats(target, args, kwargs, partial(sizes.in_general, target, args, run))


def _check_tensors_in_the_graph(graph: fx.Graph) -> None:
    """transformers checks that all of a tensor is true by reading that in Python. An operator raises just as well."""
    for check in graph.find_nodes(op="call_function", target=compat.check):
        item: Any = check.args[0] if check.args else None
        if getattr(item, "target", None) == "item" and len(item.users) == 1 and item.args[0].target == "_is_all_true":
            truth = item.args[0]
            truth.target = "all"
            check.target, check.args, check.kwargs = compat.assert_async, (truth,), {}
            graph.erase_node(item)
    for check in graph.find_nodes(op="call_function", target=compat.check_tensor_all):  # older torch would drop these
        with graph.inserting_before(check):
            truth = graph.call_method("all", (nodes.among((check.args, check.kwargs))[0],))
        check.target, check.args, check.kwargs = compat.assert_async, (truth,), {}


@contextlib.contextmanager
def tracing_with(sizes: FreeSizes) -> Iterator[None]:
    """While Dynamo traces in our turn."""
    run_node, repeats = compat.dynamo_utils.run_node, RepeatedFakes()
    usual_asserts = compat.output_graph.insert_deferred_runtime_asserts

    def run(tracer: Any, node: fx.Node, args: Any, kwargs: Any, module: Any) -> Any:
        usual = partial(run_node, tracer, node, nnmodule=module)
        is_call = node.op in ("call_function", "call_method")
        return _run_fake(sizes, repeats, node.target, args, kwargs, usual) if is_call else usual(args, kwargs)

    def add_asserts(module: fx.GraphModule, *args: Any, **kwargs: Any) -> None:
        _check_tensors_in_the_graph(module.graph)
        usual_asserts(module, *args, **kwargs)

    with (
        replaced_here(compat.output_graph, "insert_deferred_runtime_asserts", add_asserts),
        replaced_here(compat.dynamo_utils, "run_node", run),
        replaced_here(compat.TensorVariable, "call_method", RepeatedSizes().call_method),
        sizes.applied(),
    ):
        yield


def _is_weight(node: fx.Node, example: Any, arguments: tuple[str, ...], assigned: set[str]) -> bool:
    """A buffer that the Python assigns to is state, and a parameter among the caller's arguments is an input."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    path = str(source)
    if isinstance(example, torch.nn.Parameter):
        is_held = "'_parameters'" in path or not any(f"local_name={name!r}" in path for name in arguments)
    else:
        is_held = type(example) is Tensor and "'_buffers'" in path and getattr(source, "index", "") not in assigned
    return is_held and example.layout == torch.strided and example.is_cpu


def _stays_inside(node: fx.Node) -> bool:
    """False if the graph writes to the tensor, or hands out a view through which its caller could."""
    group = aliases.group_of(node)
    return not aliases.writers(group) and not any(user.op == "output" for each in group for user in each.users)


def _is_cache(node: fx.Node) -> bool:
    """Keys or values, as batch x heads x tokens x depth."""
    if len(nodes.shape(node)) != 4 or len(readers := nodes.readers(node)) != 1:
        return False
    joined = readers[0]
    if nodes.packet(joined) not in (aten.cat, aten.concat, aten.concatenate) or joined.kwargs["dim"] not in (2, -2):
        return False
    first, *others = nodes.arguments(joined)["tensors"]
    return first is node and node not in others and getattr(facts(joined).memory, "order", ()) == (0, 1, 2, 3)


def _depends_on_values(node: fx.Node) -> bool:
    value = node.meta.get("example_value")
    is_check = node.target is aten._assert_scalar.default
    return is_check or (isinstance(value, Tensor) and bool(free_unbacked_symbols(value)))


def _mode_of(module: fx.GraphModule) -> Any:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return next(value.fake_mode for value in values if hasattr(value, "fake_mode"))


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, sizes: FreeSizes) -> None:
        super().__init__(module)
        repeats = (lambda *call: call[-1]()) if _has_custom_operators(module.graph) else RepeatedNodes()
        self._run = partial(_run_fake, sizes, repeats)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if any(target is each for each in AUTOCAST):  # it is off, and stays so
            return None
        return self._run(target, args, kwargs, lambda args, kwargs: target(*args, **kwargs))

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        # A fake may be contiguous where the real tensor is not.
        method = partial(always_contiguous, args[0]) if target == "contiguous" else getattr(args[0], target)
        return self._run(target, args, kwargs, lambda args, kwargs: method(*args[1:], **kwargs))


def _has_custom_operators(graph: fx.Graph) -> bool:
    spaces = (str(node.target).partition(".")[0] for node in graph.nodes if isinstance(node.target, OPERATORS))
    return any(space != "aten" for space in spaces)


def _retrace(module: fx.GraphModule, fakes: list[Any], sizes: FreeSizes) -> fx.GraphModule:
    def run(*values: Any) -> Any:
        with fx.traceback.preserve_node_meta():
            return _Interpreter(module, sizes).run(*values)

    try:
        # The context holds a fresh fake mode for backends, but these tensors belong to Dynamo's own.
        with (
            our_turn(),
            quietly(),
            compat.tracing_context(None),
            _mode_of(module),
            torch.no_grad(),
            sizes.for_bookkeeping(),
            replaced_here(proxy_tensor, compat.TENSOR_METADATA, lambda _: None),
        ):
            return proxy_tensor.make_fx(run, pre_dispatch=True)(*fakes)
    except Exception as error:  # tracing fails with many types
        raise NotCapturable(first_line(error)) from error


def _note_real_memory(graph: fx.Graph, examples: list[Any]) -> None:
    """Fakes do not always lie as the CPU's kernels leave their results."""

    def visit(node: fx.Node, values: dict[fx.Node, Any]) -> None:
        general = facts(node).memory
        aliases.note_memory(node, values)
        # A size of 1 hides a dimension's place, which other calls need.
        if general and not all(map(nodes.is_fixed, nodes.shape(node))) and lies_in(values[node], general.order):
            facts(node).memory = dataclasses.replace(facts(node).memory, order=general.order)  # type: ignore[type-var]
        # Only the values tell whether a write would reach the caller's memory, as it does through dropout.
        for target in nodes.written(node.next):
            if storages(value := values[target]) & given:
                values[target] = value.new_empty_strided(value.shape, value.stride()).copy_(value)

    values = [each.node.hint if isinstance(each, torch.SymInt | torch.SymFloat) else each for each in examples]
    given = storages(values)
    try:
        with quietly(), for_inference():
            evaluate_seeded(graph, values, visit)
    except (RuntimeError, IndexError) as error:
        raise NotCapturable(first_line(error)) from error


def _keep_what_must_run(graph: fx.Graph) -> None:
    """A model may call an operator only to see whether it raises."""
    for node in graph.nodes:
        is_check = nodes.packet(node) is not None and nodes.may_refuse_values(nodes.label(node))
        if nodes.is_custom(node) or (is_check and not any(user.users or user.op == "output" for user in node.users)):
            facts(node).varies = True


def _without_metadata(graph: fx.Graph) -> fx.Graph:
    """That of Dynamo's nodes holds all of its state."""
    result, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        copies[node] = nodes.copy_without_meta(result, node, copies.__getitem__)
    return result


def trace(
    module: fx.GraphModule, examples: list[Any], frame: TracedFrame, sizes: FreeSizes, arguments: tuple[str, ...] = ()
) -> Traced:
    """Call it while Dynamo compiles, so that what the trace assumes of sizes joins Dynamo's guards.

    `arguments` are the frame's variables that hold what the caller has passed.
    """
    frame.check_generators(module.graph)
    frame.check_cached_functions(module.graph)
    frame.guard_methods()
    if torch.nn.TransformerEncoder.forward.__code__ in frame.codes:
        zero_padding_in_graph(module, examples, frame.objects.values())
    placeholders = module.graph.find_nodes(op="placeholder")
    if torch.is_autocast_enabled("cpu") or any(map(turns_autocast_on, module.graph.nodes)):
        raise NotCapturable("it runs under autocast")
    if any(isinstance(x, Tensor) and (type(x) not in (Tensor, torch.nn.Parameter) or not x.is_cpu) for x in examples):
        raise NotCapturable("it takes a tensor of a subclass, or on another device")
    if any(getattr(node.target, "__name__", node.target) in RESHAPES_IN_PLACE for node in module.graph.nodes):
        raise NotCapturable("it changes a tensor's shape in place")
    if any(map(_depends_on_values, module.graph.nodes)):
        raise NotCapturable("a size or a check depends on the values of a tensor")
    if asks_for_strides := bytecode.asks_for_strides(frame.codes):
        sizes.guard_smallest_sizes()
    traced = _retrace(module, [node.meta["example_value"] for node in placeholders], sizes)
    grad_modes = [node for node in module.graph.nodes if node.target is compat.set_grad_enabled]
    for node in traced.graph.find_nodes(op="call_function", target=compat.set_grad_enabled):
        traced.graph.erase_node(node)
    attributes = {node: getattr(traced, node.target) for node in traced.graph.find_nodes(op="get_attr")}  # type: ignore[arg-type]
    graph, made = plain_graph(traced.graph, {n: v for n, v in attributes.items() if type(v) is Tensor}, _layer_of)
    fakes = {made[node]: node.meta.get("val") for node in made}
    if any(getattr(node.target, "namespace", "aten") != "aten" for node in graph.nodes):  # it must not run twice
        for node in fakes:
            aliases.note_memory(node, fakes)
    else:
        assumed = {node: memory_order(fake) for node, fake in fakes.items() if isinstance(fake, Tensor)}
        for node, order in assumed.items():
            facts(node).memory = Memory(order, ())
        _note_real_memory(graph, examples)
        # Dynamo answers from its fakes, and leaves no trace of the question.
        if asks_for_strides and any(facts(node).memory.order != order for node, order in assumed.items()):  # type: ignore[union-attr]
            raise Mistraced("forward asks how a tensor lies in memory, which Dynamo has guessed wrongly")
    _keep_what_must_run(graph)
    inputs = without_identities(graph).find_nodes(op="placeholder")
    for node, given in zip(inputs, placeholders, strict=True):  # a Python number need not come in its fake's dtype
        facts(node).sure_dtype = not getattr(given.meta.get("grapharg"), "pass_arg_as_tensor", False)
    assigned = bytecode.assigned_attributes(frame.codes)
    weights = [
        index
        for index, node in enumerate(inputs)
        if _is_weight(placeholders[index], examples[index], arguments, assigned) and _stays_inside(node)
    ]
    buffers = [
        index
        for index in weights
        if type(examples[index]) is Tensor and any(nodes.packet(x) is not aten.batch_norm for x in inputs[index].users)
    ]
    results, given = (
        needs_gradient(fx.map_arg(each, lambda node: node.meta.get("example_value")))
        for each in (module.graph.output_node().args[0], placeholders)
    )
    held = [str(node.target) for node in module.graph.nodes if node.op in ("get_attr", "call_module")]
    result = Traced(
        graph,
        weights,
        buffers,
        final_grad_mode=grad_modes[-1].args[0] if grad_modes else None,
        source=_without_metadata(module.graph),
        accepts=_described(module),
        has_gradient=torch.is_grad_enabled(),
        inputs_need_gradient=given,
        outputs_need_gradient=results,
        is_repeatable=not (frame.draws_in_python or why_not_repeatable(graph)),
        constants={name: operator.attrgetter(name)(module) for name in held},
        caches=[] if asks_for_strides or torch.is_grad_enabled() else [n for n, x in enumerate(inputs) if _is_cache(x)],
    )
    check_gradient(graph, results, result.final_grad_mode)
    return result
