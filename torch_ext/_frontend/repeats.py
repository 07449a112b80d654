"""Traces each kind of call once. Most of a model repeats one block, and an operator on symbolic sizes is slow to trace.

The results of equal calls share a fake storage, so they tell nothing about which values share memory.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_ext import _torch_compat as compat
from torch_ext._fx import nodes

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (type(None), type(...), bool, int, float, str, torch.dtype, torch.device, torch.memory_format)


class _Unique(Exception):
    """A call that is not known to be like any other."""


def _outline(value: Any, tensors: list[Tensor]) -> Hashable:
    """All that a fake kernel can read of an argument."""
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, _SYMBOLIC):
        return value.node.expr
    if isinstance(value, list | tuple):
        return isinstance(value, list), *(_outline(item, tensors) for item in value)
    if isinstance(value, slice):
        return slice, _outline((value.start, value.stop, value.step), tensors)
    if not _is_plain(value):
        raise _Unique
    first = next((index for index, each in enumerate(tensors) if each is value), None)
    tensors.append(value)
    geometry = _outline((*value.shape, *value.stride(), value.storage_offset()), tensors)
    return value.dtype, value.fake_device, value.requires_grad, geometry, first


def _holds_values(constant: Tensor | None) -> bool:
    return constant is not None and constant.numel() > 0


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is compat.FakeTensor and value.layout == torch.strided and not value.is_nested
    return is_dense and not _holds_values(value.constant) and not value.is_complex()


def _call_of(target: Any, args: Any, kwargs: Any) -> tuple[Hashable, list[Tensor]]:
    """None in the place of the key of a call that has to run."""
    name, tensors = str(getattr(target, "__name__", target)), list[Tensor]()
    package = "torch" if isinstance(target, str) else (getattr(target, "__module__", None) or "").partition(".")[0]
    if package not in ("torch", "_operator") or name.endswith("_") or torch.is_grad_enabled():
        return None, []
    try:
        arguments = _outline((args, tuple(kwargs.items())), tensors)
    except _Unique:
        return None, []
    return (target, arguments, torch.get_default_dtype(), torch.is_autocast_enabled("cpu")), tensors


@dataclass
class _Record:
    results: list[int | Tensor]  # the place of an argument that is returned, or a tensor like the result
    container: type | None
    steps: Any = None

    @classmethod
    def of(cls, result: Any, tensors: list[Tensor], versions: list[int]) -> "_Record | None":
        container = type(result) if type(result) in (tuple, list) else None
        values = result if container else [result]
        if versions != list(map(compat.version_of, tensors)) or not all(map(_is_plain, values)):
            return None
        if any(each.requires_grad or free_unbacked_symbols(each) for each in values):
            return None
        places = {id(each): index for index, each in enumerate(tensors)}
        return cls([places[id(each)] if id(each) in places else compat.fake_like(each) for each in values], container)

    def values(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensors[each] if isinstance(each, int) else compat.fake_like(each) for each in self.results]

    def packed(self, values: list[Tensor]) -> Any:
        return self.container(values) if self.container else values[0]


class RepeatedFakes:
    """Gives the result that an equal call had."""

    def __init__(self) -> None:
        self._records: dict[Hashable, _Record] = {}

    def __call__(self, target: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        key, tensors = _call_of(target, args, kwargs)
        if record := self._records.get(key):
            return record.packed(record.values(tensors))
        versions, result = list(map(compat.version_of, tensors)), run()
        if key and (record := _Record.of(result, tensors, versions)):
            self._records[key] = record
        return result


class RepeatedSizes:
    """Dynamo adds a node for each dimension whenever Python reads a shape. Equal shapes can share theirs."""

    def __init__(self) -> None:
        self._read = compat.TensorVariable.call_method
        self._known: dict[Hashable, Any] = {}

    def call_method(self, tensor: Any, frame: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_shape = name == "size" and not args and not kwargs and type(tensor) is compat.TensorVariable
        fake: Any = tensor.as_proxy().node.meta.get("example_value") if is_shape else None
        if not _is_plain(fake) or frame.symbolic_torch_function_state.in_torch_function_mode():
            return self._read(tensor, frame, name, args, kwargs)
        key = frame.output.current_tracer, _outline(tuple(fake.shape), [])
        if key not in self._known:
            self._known[key] = self._read(tensor, frame, name, args, kwargs)
        return self._known[key]


@dataclass
class _Steps:
    inputs: list[fx.Node]
    made: list[fx.Node]
    outputs: list[fx.Node]


class RepeatedNodes:
    """The same under `make_fx`, where it also copies the nodes that the equal call made."""

    def __init__(self) -> None:
        self._records: dict[Hashable, _Record] = {}

    def __call__(self, target: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        with compat.without_torch_function():
            key, tensors = _call_of(target, args, kwargs)
            inputs, versions = [_node_of(each, tracer) for each in tensors], list(map(compat.version_of, tensors))
            if None in inputs:
                key = None
            if record := self._records.get(key):
                return _replay(record, tensors, inputs, tracer)
        last, result = next(iter(reversed(tracer.graph.nodes))), run()
        with compat.without_torch_function():
            if key and (record := _Record.of(result, tensors, versions)):
                outputs = [_node_of(each, tracer) for each in (result if record.container else [result])]
                record.steps = _Steps(inputs, _tensor_nodes_after(last), outputs)
                if _can_be_copied(record.steps):
                    self._records[key] = record
        return result


def _node_of(tensor: Tensor, tracer: Any) -> Any:
    slot = proxy_tensor.get_proxy_slot(tensor, tracer, None)
    return slot.proxy.node if slot is not None and not _holds_values(slot.constant) else None


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float))


def _tensor_nodes_after(last: fx.Node) -> list[fx.Node]:
    """The nodes of sizes serve the copies too, since equal calls have equal sizes."""
    made = []
    while (last := last.next).op != "root":
        made += [] if _is_size(last) else [last]
    return made


def _can_be_copied(steps: _Steps) -> bool:
    known = {*steps.inputs, *steps.made}
    return known.issuperset(steps.outputs) and all(
        node.op == "call_function"
        and not getattr(compat.schema_of(node.target), "is_mutable", False)
        and not nodes.is_custom(node)
        and all(source in known or _is_size(source) for source in node.all_input_nodes)
        for node in steps.made
    )


def _replay(record: _Record, tensors: list[Tensor], inputs: list[fx.Node], tracer: Any) -> Any:
    copies = dict(zip(record.steps.inputs, inputs, strict=True))
    modules = fx.traceback.get_current_meta().get("nn_module_stack", {})
    for node in record.steps.made:
        copies[node] = nodes.copy_without_meta(tracer.graph, node, lambda source: copies.get(source, source))
        copies[node].meta.update(node.meta, nn_module_stack=modules)
    values = record.values(tensors)
    for value, node in zip(values, record.steps.outputs, strict=True):
        proxy_tensor.set_proxy_slot(value, tracer, compat.ProxyTensor(fx.Proxy(copies[node], tracer), None))
    return record.packed(values)
