"""PyTorch's fused transformer operators, which Dynamo records whole, decomposed into operators that the passes know."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext import _torch_compat as compat


def _self_attention(
    x: Tensor, heads: int, terms: Any, mask: Tensor | None, mask_type: int | None
) -> tuple[Tensor, Tensor]:
    """Anything but zero in the mask hides a key, whatever its dtype."""
    query, key, value = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in F.linear(x, *terms[:2]).chunk(3, 2))
    scores = query @ key.transpose(2, 3) * query.size(3) ** -0.5
    if mask is not None:
        is_padding = mask_type == 1 and mask.dim() == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask) != 0, -torch.inf)
    weights = scores.softmax(-1)
    return F.linear((weights @ value).transpose(1, 2).flatten(2), *terms[2:]), weights


def _multi_head(x: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *others: Any) -> Any:
    if key is not x or value is not x or len(others) != 8:
        return compat.multi_head_attention(x, key, value, width, heads, *others)
    *terms, mask, needs_weights, averages, mask_type = others
    result, weights = _self_attention(x, heads, terms, mask, mask_type)
    return result, (weights.mean(1) if averages else weights) if needs_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *others: Any) -> Tensor:
    attention, (uses_gelu, norm_first, epsilon), norms, layers = others[:4], others[4:7], others[7:11], others[11:15]
    mask, mask_type = (*others[15:], None, None)[:2]
    blocks = [
        lambda y: _self_attention(y, heads, attention, mask, mask_type)[0],
        lambda y: F.linear((F.gelu if uses_gelu else F.relu)(F.linear(y, *layers[:2])), *layers[2:]),  # type: ignore[operator]
    ]
    for block, (weight, bias) in zip(blocks, (norms[:2], norms[2:]), strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, epsilon)
    return x


DECOMPOSED: dict[Any, Any] = {
    compat.multi_head_attention: _multi_head,
    compat.encoder_layer_forward: _encoder_layer,
}
