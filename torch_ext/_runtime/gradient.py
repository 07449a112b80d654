"""Gives the results of our forward a gradient, by running the graph again in PyTorch if `backward` asks for one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._passes import aliases, nodes


@dataclass(frozen=True)
class BothForms:
    fast: Callable[..., Any]
    original: Callable[..., Any]
    differentiable: list[bool]  # for each output


def why_not_repeatable(graph: fx.Graph) -> str | None:
    if any(nodes.has_tag(node, torch.Tag.nondeterministic_seeded) and _draws(node) for node in graph.nodes):
        return "it draws random numbers"
    if any(aliases.writers(aliases.group_of(node)) for node in graph.find_nodes(op="placeholder")):
        return "it writes to an input or a buffer"
    return None


def _draws(node: fx.Node) -> bool:
    """Attention and recurrent layers do only for dropout."""
    return bool(node.kwargs.get("dropout_p", node.kwargs.get("train", True)))


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forms: BothForms, *values: Any) -> tuple[Any, ...]:
        # Autograd forbids writes to a view that a function returns.
        outputs = [each.detach() if isinstance(each, Tensor) else each for each in forms.fast(*values)]
        inputs, results = ([each for each in group if isinstance(each, Tensor)] for group in (values, outputs))
        memory = [each.untyped_storage()._cdata for each in (*inputs, *results) if each.layout == torch.strided]
        # A write to one of two outputs that share memory would not reach the other's history. Saved, it raises.
        shared = [x for x in results if x.layout == torch.strided and memory.count(x.untyped_storage()._cdata) > 1]
        # Inference tensors cannot be saved, and need no check.
        ctx.values = [None if isinstance(each, Tensor) and not each.is_inference() else each for each in values]
        ctx.save_for_backward(*(each for each in inputs if not each.is_inference()), *shared)
        ctx.forms = forms
        ctx.set_materialize_grads(False)
        constant = (each for each, varies in zip(outputs, forms.differentiable, strict=True) if not varies)
        ctx.mark_non_differentiable(*(each for each in constant if isinstance(each, Tensor)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed, is_nested = iter(ctx.saved_tensors), ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            values = [next(saved) if each is None else each for each in ctx.values]
            # Fresh nodes, or an input that stems from another would be counted twice.
            values = [each.view_as(each) if wanted else each for each, wanted in zip(values, needed, strict=True)]
            outputs = ctx.forms.original(*values)
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None and pair[0].requires_grad]
        if not pairs:
            return (None,) * (1 + len(values))
        roots, seeds = zip(*pairs, strict=True)
        sources = [each for each, wanted in zip(values, needed, strict=True) if wanted]
        found = iter(torch.autograd.grad(roots, sources, seeds, create_graph=is_nested, allow_unused=True))
        return None, *(next(found) if wanted else None for wanted in needed)
