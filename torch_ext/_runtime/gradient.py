"""Gives the results of our forward a gradient, by running the graph again in PyTorch if `backward` asks for one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ext._frontend.differentiable import needs_gradient
from torch_ext._frontend.dynamo import Traced
from torch_ext._runtime.compiled import CompiledGraph
from torch_ext._runtime.weights import fingerprint


def with_gradient(compiled: CompiledGraph, traced: Traced) -> Callable[..., Any]:
    if not traced.has_gradient:
        return compiled
    differentiable = traced.outputs_need_gradient
    weights = set(traced.weights) - set(traced.buffers)

    def run(*values: Any) -> Any:
        if needs_gradient(values) != traced.inputs_need_gradient:  # Dynamo's guards can miss `requires_grad_`
            return traced.in_pytorch(*values)
        outputs = compiled(*values)
        if not any(differentiable):
            return outputs
        # PyTorch's own backward may not need an input, and the caller is then free to overwrite it.
        kept = [x.clone() if isinstance(x, Tensor) and n not in weights else x for n, x in enumerate(values)]
        return _Recomputed.apply(traced, list(zip(outputs, differentiable, strict=True)), weights, *kept)

    return run


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, traced: Traced, results: list[tuple[Any, bool]], weights: set[int], *values: Any
    ) -> tuple[Any, ...]:
        # Autograd forbids writes to a view that a function returns.
        outputs = [each.detach() if isinstance(each, Tensor) else each for each, _ in results]
        # Inference tensors cannot be saved, and need no check.
        ctx.values = [None if isinstance(each, Tensor) and not each.is_inference() else each for each in values]
        ctx.save_for_backward(*(each for each, plain in zip(values, ctx.values, strict=True) if plain is None))
        ctx.traced, ctx.weights, ctx.fingerprint = traced, weights, fingerprint([values[n] for n in weights])
        ctx.set_materialize_grads(False)
        constant = (each for each, (_, varies) in zip(outputs, results, strict=True) if not varies)
        ctx.mark_non_differentiable(*(each for each in constant if isinstance(each, Tensor)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed, is_nested = iter(ctx.saved_tensors), ctx.needs_input_grad[3:], torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            values = [next(saved) if each is None else each for each in ctx.values]
            if fingerprint([values[n] for n in ctx.weights]) != ctx.fingerprint:  # autograd misses a write to `.data`
                raise RuntimeError("torch_ext: a weight has changed between forward and backward; call forward again")
            # Fresh nodes, or an input that stems from another would be counted twice.
            values = [each.view_as(each) if wanted else each for each, wanted in zip(values, needed, strict=True)]
            outputs = ctx.traced.in_pytorch(*values)
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None and pair[0].requires_grad]
        if not pairs:
            return (None,) * (3 + len(values))
        roots, seeds = zip(*pairs, strict=True)
        sources = [each for each, wanted in zip(values, needed, strict=True) if wanted]
        found = iter(torch.autograd.grad(roots, sources, seeds, create_graph=is_nested, allow_unused=True))
        return None, None, None, *(next(found) if wanted else None for wanted in needed)
