"""Every name that we take from a private module of PyTorch's. They are known on torch 2.9, 2.14 and 2.16.

Each is imported when it is first used, since Dynamo and export take seconds to import.
"""

import functools
import importlib
import types
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]

GRAPH_CLASS = "_get_graph_module_cls"  # a function of `lazy_graphs`
NUMPY_RANDOM = "torch._numpy.random"
SIZES_OF_A_TENSOR = "_produce_dyn_sizes_from_int_tuple"  # a method of ShapeEnv
TENSOR_METADATA = "_extract_tensor_metadata"  # a function of proxy_tensor, whose results we never read
# A module, and after a colon the path of an attribute in it.
_PLACES = {
    "CompiledModule": "torch._dynamo.eval_frame:OptimizedModule",
    "ConstantVariable": "torch._dynamo.variables:ConstantVariable",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "FakeTensorMode": "torch._subclasses:FakeTensorMode",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "ModuleVariable": "torch._dynamo.variables.nn_module:UnspecializedNNModuleVariable",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "Patcher": "torch.fx._symbolic_trace:_Patcher",
    "ProxyTensor": "torch.fx.experimental.proxy_tensor:_ProxyTensor",
    "RandomVariable": "torch._dynamo.variables.misc:RandomVariable",
    "SkipFrame": "torch._dynamo.exc:SkipFrame",
    "TensorVariable": "torch._dynamo.variables:TensorVariable",
    "TorchDynamoException": "torch._dynamo.exc:TorchDynamoException",
    "TranslatorBase": "torch._dynamo.symbolic_convert:InstructionTranslatorBase",
    "TupleVariable": "torch._dynamo.variables:TupleVariable",
    "VariableTracker": "torch._dynamo.variables:VariableTracker",
    "ConvNd": "torch.nn.modules.conv:_ConvNd",
    "assert_async": "torch:_assert_async",
    "autocast_pass": "torch._export.passes.replace_autocast_with_hop_pass:",
    "check": "torch:_check",
    "check_tensor_all": "torch:_check_tensor_all",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "convert_frame": "torch._dynamo.convert_frame:",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "dynamo_config": "torch._dynamo:config",
    "dynamo_functions": "torch._dynamo.variables.functions:",
    "dynamo_guards": "torch._dynamo.guards:",
    "dynamo_sources": "torch._dynamo.source:",
    "dynamo_user_defined": "torch._dynamo.variables.user_defined:",
    "dynamo_utils": "torch._dynamo.utils:",
    "encoder_layer_forward": "torch:_transformer_encoder_layer_fwd",
    "enter_autocast": "torch.amp:_enter_autocast",
    "error_on_graph_break": "torch._dynamo:error_on_graph_break",
    "exit_autocast": "torch.amp:_exit_autocast",
    "export_internals": "torch.export._trace:",
    "guard_scope": "torch._dynamo.guards:_get_closure_vars",
    "has_global_hooks": "torch.nn.modules.module:_has_any_global_hook",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "is_fx_tracing": "torch.fx._symbolic_trace:is_fx_symbolic_tracing",
    "lazy_graphs": "torch.fx._lazy_graph_module:",
    "logging": "torch._logging:",
    "meta_utils": "torch._subclasses.meta_utils:",
    "multi_head_attention": "torch:_native_multi_head_attention",
    "output_graph": "torch._dynamo.output_graph:",
    "reset_code": "torch._C._dynamo.eval_frame:reset_code",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "sym_sqrt": "torch:_sym_sqrt",
    "symbolic_shapes": "torch.fx.experimental.symbolic_shapes:",
    "tracing_context": "torch._guards:tracing",
    "without_torch_function": "torch._C:DisableTorchFunction",
}


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    module, _, path = _PLACES[name].partition(":")
    value = globals()[name] = functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))
    return value


def schema_of(target: Any) -> Any:
    """None for anything but an overload of an operator."""
    return getattr(target, "_schema", None)


def traced_frame() -> Any:
    """The innermost function that Dynamo is tracing in this thread, or None."""
    root = getattr(importlib.import_module("torch._dynamo.symbolic_convert").tls, "current_tx", None)
    return root and root.output.current_tx


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def set_arguments(node: torch.fx.Node, args: Any, kwargs: Any) -> None:
    """An assignment to any attribute of a node also files it anew in its graph's index, which is slow."""
    node._update_args_kwargs(args, kwargs)  # type: ignore[attr-defined]


def storage_address(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def plain_storage(tensor: Any) -> int | None:
    """The address of the storage of an ordinary tensor or parameter on the CPU."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and torch._C._has_storage(tensor)
    return storage_address(tensor.untyped_storage()) if is_plain else None


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def use_count(tensor: torch.Tensor) -> int:
    return tensor._use_count()  # type: ignore[attr-defined]


def after_weak_reference(tensor: torch.Tensor) -> None:
    """Older releases need this after a weak reference to the tensor has been followed."""
    tensor._fix_weakref()  # type: ignore[attr-defined]


def original_expression(size: Any) -> Any:
    """Of a symbolic size or its node, before any of its symbols was found to be fixed."""
    return getattr(size, "node", size)._expr


def is_transformed() -> bool:
    """True under forward-mode differentiation or `torch.func`."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def path_of(source: Any) -> str:
    """The expression by which Dynamo reaches a value, such as L['args'][0]."""
    return source.name() if callable(source.name) else source.name


def fake_like(fake: Any) -> Any:
    """Another fake tensor on the same storage. It keeps what is known of the layout, which is slow to work out."""
    from torch._subclasses.fake_tensor import in_kernel_invocation_manager

    with in_kernel_invocation_manager(fake.fake_mode), torch._C._DisablePythonDispatcher():
        return type(fake)(fake.fake_mode, fake, fake.fake_device)


def evaluate_from_two(environment: Any, question: Any) -> bool | None:
    """What follows if each of a ShapeEnv's sizes is at least 2."""
    ranges = {symbol: environment.var_to_range[symbol] for symbol in question.free_symbols}
    if any(not symbol.is_nonnegative or known.upper < 2 for symbol, known in ranges.items()):
        return None
    from_two = tuple((symbol, type(known)(max(2, known.lower), known.upper)) for symbol, known in ranges.items())
    answer = environment._maybe_evaluate_static(question, var_to_range=from_two)
    return None if answer is None else bool(answer)


def hints_of(environment: Any) -> dict[Any, Any]:
    """What each symbol of a ShapeEnv was in the example."""
    return environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val


def size_conditions(output: Any) -> list[str]:
    """What Dynamo's record of a frame assumes of sizes and strides, as Python."""
    fakes = output.shape_env.tracked_fakes
    return output.shape_env.produce_guards(
        [each.fake for each in fakes],
        [each.source for each in fakes],
        source_ref=path_of,
        input_contexts=[each.symbolic_context for each in fakes],
        ignore_static=True,
    )


def function_modes() -> list[Any]:
    """Whether `__torch_function__` is on, and the types of its modes, with the device of those that set one."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return [torch._C._is_torch_function_enabled(), *((type(mode), getattr(mode, "device", None)) for mode in modes)]


def forget_traced_tensors(output: Any) -> None:
    """Dynamo's record of a frame holds weak references to them, which would stop `swap_tensors`."""
    from torch._dynamo import convert_frame

    if clear := getattr(convert_frame, "clear_compile_context_weakrefs", None):
        clear(types.SimpleNamespace(output_graph_for_cleanup=output), None)
