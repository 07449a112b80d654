"""The graphs that format versions 1 and 2 calibrated. Their layers had fewer operators fused into them."""

from collections.abc import Hashable
from typing import Any

from torch import fx

from torch_ext._fx import nodes
from torch_ext._ir import engine
from torch_ext._lowering import convolution
from torch_ext._lowering.activations import COMMON
from torch_ext._passes import epilogues
from torch_ext._passes.pipeline import BEFORE_PRECISION, run_passes
from torch_ext._quantization.layers import fold_into_weights
from torch_ext._quantization.observers import Summary
from torch_ext._quantization.recipe import Recipe
from torch_ext._runtime.calibrated_weights import checksums

LAST_PASS = "use single operators"
OPERATORS = {
    "affine": "fused_elementwise",
    "max_pool": "max_pool2d",
    "avg_pool": "avg_pool2d",
    "global_avg_pool": "global_avg_pool2d",
}


def lowered_as_before(folded: fx.Graph) -> fx.Graph:
    return run_passes(nodes.copy_of(folded), after="widen", until=LAST_PASS)


def _join_to_volume(node: fx.Node) -> fx.Node | None:
    source = nodes.first_input(node)
    if engine.kind(source) not in ("conv", "transposed_conv") or len(nodes.shape(source)) != 5:
        return None
    return (epilogues.join_activation if node.target in COMMON else epilogues.join_per_channel)(node)


def _fold_border_of_volume(node: fx.Node) -> Any:
    return convolution.BORDER_RULES[node.target](node) if len(nodes.shape(node)) == 5 else None


class Version2Summary(Summary):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"qparams" if name == "range" else name: value for name, value in state.items()})


class Version2Recipe(Recipe):
    def lowered(self, folded: fx.Graph) -> fx.Graph:
        nodes.apply_rules(graph := lowered_as_before(folded), convolution.VOLUME_RULES)
        joins = dict.fromkeys([nodes.aten.batch_norm.default, *COMMON], _join_to_volume)
        nodes.apply_rules(graph, joins | {engine.Operator("conv"): _fold_border_of_volume})
        fold_into_weights(graph)
        return graph

    def operator_of(self, node: fx.Node) -> Hashable:
        name = str(nodes.packet(node) or node.op)
        if engine.kind(node) in OPERATORS:
            return f"torch_ext.{OPERATORS[str(engine.kind(node))]}"
        if name in ("aten.matmul", "aten.bmm"):
            return "torch_ext.bmm" if len(nodes.shape(node)) == 3 else "aten.unflatten"
        return name

    def rewritten(self, prepared: fx.Graph) -> fx.Graph:
        return run_passes(super().rewritten(prepared), after=LAST_PASS, until=BEFORE_PRECISION)

    def calibrated_weights(self, submodules: Any) -> dict[str, int] | None:
        if self.checksums is None:  # the first pickles held none. By now their submodules are whole
            found = [checksums(module, path) for module, path in submodules.items() if "." not in path]
            self.checksums = {path: value for each in found for path, value in each.items()}
        return self.checksums
