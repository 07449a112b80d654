"""Reads the ranges of a model that was trained with fake quantization, by `torch.ao` or by torchao's PT2E flow."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_ext._frontend.copying import independent_copy, user_hooks
from torch_ext._fx import nodes
from torch_ext._passes.fake_quantization import FAKE
from torch_ext._quantization.observers import QParams

PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric)


class FixedQuantizer(nn.Module):
    """A fake quantizer that no longer observes. Pickles of models in parts name this class."""

    def __init__(self, trained: Any) -> None:
        super().__init__()
        self.training, self.enabled = False, bool(trained.fake_quant_enabled)
        self.bounds = trained.quant_min, trained.quant_max
        self.axis = trained.ch_axis if trained.qscheme in PER_CHANNEL else None
        terms = trained.scale.detach().clone(), trained.zero_point.detach().round().to(torch.int32)
        self.terms = terms if self.axis is not None else (float(terms[0]), int(terms[1]))

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, *self.terms, *self.bounds)  # type: ignore[call-overload]
        return torch.fake_quantize_per_channel_affine(x, *self.terms, self.axis, *self.bounds)  # type: ignore[call-arg]


def _is_quantizer(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("fake_quant_enabled", "scale", "zero_point", "quant_min"))


def _is_exported(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule) and hasattr(module, "_in_spec")


def _stop_counting_batches(module: fx.GraphModule) -> None:
    """An exported batch norm goes on with that in eval mode."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.add_.Tensor):
        if str(node.all_input_nodes[0].target).endswith("num_batches_tracked") and not node.users:
            module.graph.erase_node(node)
    module.recompile()


def observed(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module.activation_post_process(type(module).forward(module, *args, **kwargs))


def with_fixed_quantizers(model: Any) -> Any:
    """A copy without the state and the hooks that only training needs, or else the model itself."""
    if not isinstance(model, nn.Module) or not (_is_exported(model) or any(map(_is_quantizer, model.modules()))):
        return model
    result = independent_copy(model)
    for module in list(result.modules()):
        for name, child in list(module._modules.items()):
            module._modules[name] = FixedQuantizer(child) if child is not None and _is_quantizer(child) else child
        for table, key in user_hooks(module):
            source = getattr(table[key], "__module__", "")
            if source.startswith("torch.ao.") and table[key].__name__ == "_observer_forward_hook":
                vars(module)["forward"] = partial(observed, module)
                del table[key]
            elif source.startswith("torch.export."):
                del table[key]
        module.training = module.training and not _is_exported(model)  # its graph holds the mode
    if isinstance(result, fx.GraphModule) and _is_exported(result):
        _stop_counting_batches(result)
    return result


def given_qparams(node: fx.Node) -> QParams | None:
    """Of a fake quantizer whose integers fit a byte."""
    if not nodes.calls(node, FAKE) or nodes.dtype(node) != torch.float32:
        return None
    source, scale, zero_point, lowest, highest = nodes.arguments(node).values()
    shift = 128 if lowest < 0 else 0
    if not isinstance(source, fx.Node) or lowest + shift < 0 or highest + shift > 255:
        return None
    bounds = lowest + shift, highest + shift
    return QParams(scale, zero_point + shift, () if bounds == (0, 255) else bounds)


def is_trained(graph: fx.Graph) -> bool:
    return any(given_qparams(node) is not None for node in graph.nodes)
