"""Gives the results of our forward a gradient, by running the graph again in PyTorch if `backward` asks for one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._frontend.dynamo import Traced
from torch_ext._fx import aliases, nodes
from torch_ext._fx.errors import NotCapturable
from torch_ext._runtime.compiled import CompiledGraph
from torch_ext._runtime.weights import fingerprint


def why_not_repeatable(graph: fx.Graph) -> str | None:
    if any(map(nodes.draws, graph.nodes)):
        return "it draws random numbers"
    if any(map(nodes.is_custom, graph.nodes)):
        return "it calls a custom operator"
    if any(aliases.writers(aliases.group_of(node)) for node in graph.find_nodes(op="placeholder")):
        return "it writes to an input or a buffer"
    return None


def _why_outputs_are_linked(graph: fx.Graph, differentiable: list[bool]) -> str | None:
    """Autograd would see all outputs as made at once, with no path from one to another."""
    results: Any = graph.output_node().args[0]
    groups = {node: group for group in aliases.groups(graph) for node in group}
    outputs = [node for node, varies in zip(results, differentiable, strict=True) if varies]
    others = [node for node, varies in zip(results, differentiable, strict=True) if not varies and node in groups]
    for position, output in enumerate(outputs):
        if any(node.op == "placeholder" for node in groups[output]):
            return "it returns a view of an input"
        behind, pending = set[fx.Node](), [output]
        while pending:
            if (node := pending.pop()) not in behind:
                behind.add(node)
                pending += [*node.all_input_nodes, *groups[node], *aliases.writers(groups[node])]
        if not behind.isdisjoint(outputs[:position] + outputs[position + 1 :]) or set(others) & set(groups[output]):
            return "one of its outputs is computed from another"
    return None


def _needs_gradient(values: Any) -> list[bool]:
    return [getattr(each, "requires_grad", False) for each in values]


def with_gradient(compiled: CompiledGraph, module: fx.GraphModule, traced: Traced) -> Callable[..., Any]:
    """Call it while Dynamo compiles. Raises NotCapturable if only PyTorch can give the whole gradient."""
    results, given = (
        fx.map_arg(each, lambda node: node.meta.get("example_value"))
        for each in (module.graph.output_node().args[0], module.graph.find_nodes(op="placeholder"))
    )
    differentiable, traced_for = _needs_gradient(results), _needs_gradient(given)
    if not torch.is_grad_enabled():
        if traced.final_grad_mode is not None and any(differentiable):
            raise NotCapturable("it turns gradients on")
        return compiled
    if any(differentiable):
        obstacle = why_not_repeatable(traced.graph) or _why_outputs_are_linked(traced.graph, differentiable)
        if obstacle or traced.final_grad_mode is False:
            raise NotCapturable(f"gradients are on, and {obstacle or 'it turns them off'}; use torch.no_grad()")
    weights = set(traced.weights) - set(traced.buffers)

    def run(*values: Any) -> Any:
        if _needs_gradient(values) != traced_for:  # Dynamo's guards can miss `requires_grad_` on a parameter
            return module(*values)
        outputs = compiled(*values)
        if not any(differentiable):
            return outputs
        # PyTorch's own backward may not need an input, and the caller is then free to overwrite it.
        kept = [x.clone() if isinstance(x, Tensor) and n not in weights else x for n, x in enumerate(values)]
        return _Recomputed.apply(module, list(zip(outputs, differentiable, strict=True)), weights, *kept)

    return run


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, module: fx.GraphModule, results: list[tuple[Any, bool]], weights: set[int], *values: Any
    ) -> tuple[Any, ...]:
        # Autograd forbids writes to a view that a function returns.
        outputs = [each.detach() if isinstance(each, Tensor) else each for each, _ in results]
        # Inference tensors cannot be saved, and need no check.
        ctx.values = [None if isinstance(each, Tensor) and not each.is_inference() else each for each in values]
        ctx.save_for_backward(*(each for each, plain in zip(values, ctx.values, strict=True) if plain is None))
        ctx.module, ctx.weights, ctx.fingerprint = module, weights, fingerprint([values[n] for n in weights])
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
            outputs = ctx.module.forward(*values)
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None and pair[0].requires_grad]
        if not pairs:
            return (None,) * (3 + len(values))
        roots, seeds = zip(*pairs, strict=True)
        sources = [each for each, wanted in zip(values, needed, strict=True) if wanted]
        found = iter(torch.autograd.grad(roots, sources, seeds, create_graph=is_nested, allow_unused=True))
        return None, None, None, *(next(found) if wanted else None for wanted in needed)
