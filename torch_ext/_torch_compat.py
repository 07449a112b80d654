"""Every name that we take from a private module of PyTorch's. They are known on torch 2.9, 2.14 and 2.16.

Each is imported when it is first used, since Dynamo and export take seconds to import.
"""

import functools
import importlib
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]

NUMPY_RANDOM = "torch._numpy.random"
TENSOR_METADATA = "torch.fx.experimental.proxy_tensor._extract_tensor_metadata"
# A module, and after a colon the path of an attribute in it.
_PLACES = {
    "CompiledModule": "torch._dynamo.eval_frame:OptimizedModule",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "OpOverload": "torch._ops:OpOverload",
    "Patcher": "torch.fx._symbolic_trace:_Patcher",
    "RandomVariable": "torch._dynamo.variables.misc:RandomVariable",
    "SkipFrame": "torch._dynamo.exc:SkipFrame",
    "TorchDynamoException": "torch._dynamo.exc:TorchDynamoException",
    "ConvNd": "torch.nn.modules.conv:_ConvNd",
    "check": "torch:_check",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "dynamo_config": "torch._dynamo:config",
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
    "multi_head_attention": "torch:_native_multi_head_attention",
    "reset_code": "torch._C._dynamo.eval_frame:reset_code",
    "set_eval_frame": "torch._C._dynamo.eval_frame:set_eval_frame",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "sym_sqrt": "torch:_sym_sqrt",
    "tracing_context": "torch._guards:tracing",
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


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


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
