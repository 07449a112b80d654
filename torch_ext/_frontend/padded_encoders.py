"""Gives a traced `nn.TransformerEncoder` its eager values at padded positions.

An eager call drops the padded tokens, if they all come last in their rows, and leaves zeros in their place before the
final norm. Under a tracer, PyTorch masks them instead, and leaves whatever the layers make of them.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_ext import _torch_compat as compat

PADDING_ALONE = 1  # the mask type of PyTorch's fused layer


def zero_padding(tokens: Tensor, mask: Tensor) -> Tensor:
    is_padding = mask != 0
    comes_last = (is_padding.cumsum(1).ne(0) == is_padding).all()
    return tokens.masked_fill((is_padding & comes_last).unsqueeze(2), 0)


def _drops_padding(module: Any) -> bool:
    is_encoder = isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False)
    return is_encoder and torch.backends.mha.get_fastpath_enabled()


def zero_padding_in_graph(module: fx.GraphModule, examples: list[Any], objects: Iterable[Any]) -> None:
    """For a graph that Dynamo found. `objects` are those that it met on the way."""
    last_weights = {id(each.layers[-1].self_attn.in_proj_weight) for each in objects if _drops_padding(each)}
    values = dict(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True))
    for layer in module.graph.find_nodes(op="call_function", target=compat.encoder_layer_forward):
        if id(values.get(layer.args[3])) in last_weights and layer.args[-1] == PADDING_ALONE:
            readers = list(layer.users)
            with module.graph.inserting_after(layer):
                zeroed = module.graph.call_function(zero_padding, (layer, layer.args[-2]))
            zeroed.meta = dict(layer.meta)
            for reader in readers:
                reader.replace_input_with(layer, zeroed)
            module.recompile()


@contextlib.contextmanager
def zero_padding_while_exporting(model: nn.Module) -> Iterator[None]:
    inside: list[nn.Module] = []

    def after_layer(layer: nn.Module, _: Any, kwargs: dict[str, Any], tokens: Tensor) -> Tensor:
        mask = kwargs.get("src_key_padding_mask")
        is_padded = inside and mask is not None and kwargs.get("src_mask") is None and tokens.dim() == 3
        return zero_padding(tokens, mask) if is_padded else tokens  # type: ignore[arg-type]

    def leave(*_: Any) -> None:
        inside.pop()

    with contextlib.ExitStack() as stack:
        for encoder in filter(_drops_padding, model.modules()):
            stack.enter_context(encoder.register_forward_pre_hook(lambda module, _: inside.append(module)))
            stack.enter_context(encoder.register_forward_hook(leave))
            stack.enter_context(encoder.layers[-1].register_forward_hook(after_layer, with_kwargs=True))  # type: ignore[index, union-attr]
        yield
