"""The passes, in order. Every precision and every form runs this one list."""

from collections.abc import Callable
from functools import partial

from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._lowering import attention, convolution, matmuls, norms, recurrent, resize, views
from torch_ext._lowering.experts import lower_experts
from torch_ext._passes import (
    branches,
    coarse_maps,
    epilogues,
    expressions,
    fake_quantization,
    fuse,
    gathers,
    multipliers,
    simplify,
    sink_views,
    templates,
    unread_tokens,
    upsampling,
)
from torch_ext._passes.constants import fold_constants
from torch_ext._passes.glue import lower_glue
from torch_ext._passes.isolate import isolate, keep_layouts_that_decide_values
from torch_ext._passes.padded_tokens import skip_padded_tokens
from torch_ext._passes.precision import mark_int16
from torch_ext._passes.private_writes import undo_private_writes
from torch_ext._passes.rotated_int8 import round_weights
from torch_ext._passes.sizes import compute_sizes_from_inputs
from torch_ext._passes.static_types import note_dtypes, note_ranks
from torch_ext._passes.widen import widen, widen_other_filters
from torch_ext._passes.writes import undo_writes


def _by_rules(*tables: nodes.Rules) -> Callable[[fx.Graph], None]:
    """One walk, in which each rule sees what the others have made of its inputs."""
    return partial(nodes.apply_rules, rules={target: rule for table in tables for target, rule in table.items()})


PASSES: dict[str, Callable[[fx.Graph], None]] = {
    # Until `isolate` has run, no node may move and no layout may change.
    "note dtypes": note_dtypes,
    "note ranks": note_ranks,
    "undo writes": undo_writes,
    "isolate": isolate,
    "keep layouts that decide values": keep_layouts_that_decide_values,
    "fold constants": fold_constants,
    "widen": widen,
    "join fake quantizers": fake_quantization.join_quantizers,
    # The layers that have an int8 form, and what folds into them.
    "lower images": _by_rules(convolution.IMAGE_RULES),
    "simplify": _by_rules(simplify.RULES),
    "lower linear layers": _by_rules(matmuls.LINEAR_RULES, sink_views.RULES),
    "find SiLU": _by_rules(fuse.PATTERNS),
    "fuse": fuse.fuse,
    "use single operators": _by_rules(convolution.SINGLE_OPERATOR_RULES),
    "lower other windows": _by_rules(convolution.VOLUME_RULES, convolution.OTHER_RULES),
    "widen other filters": widen_other_filters,
    "find patterns": _by_rules(epilogues.PATTERNS, templates.RULES),
    "fuse epilogues": _by_rules(epilogues.RULES),
    "choose precision": mark_int16,  # `quantize` calibrates the graph here, and rewrites it
    # The other layers.
    "undo private writes": undo_private_writes,
    "fold upsampling": _by_rules(upsampling.RULES),
    "decompose": _by_rules(views.DECOMPOSITIONS),
    "compute sizes from inputs": compute_sizes_from_inputs,
    "merge branches": _by_rules(branches.RULES),
    "convolve before upsampling": _by_rules(coarse_maps.RULES),
    "lower matrix multiplications": _by_rules(matmuls.RULES, recurrent.RULES),
    "lower experts": lower_experts,
    "lower attention": _by_rules(attention.RULES, resize.PATTERNS, norms.PATTERNS),
    "lower norms and resizing": _by_rules(norms.RULES, resize.RULES, convolution.BORDER_RULES, epilogues.RULES),
    "fuse activations through views": _by_rules(epilogues.THROUGH_VIEWS),
    "split channel multipliers": _by_rules(multipliers.RULES),
    "round weights": round_weights,
    "skip unread tokens": _by_rules(unread_tokens.RULES),
    "skip padded tokens": skip_padded_tokens,
    "gather windows": _by_rules(gathers.RULES),
    # What lies between them.
    "lower glue": lower_glue,
    "compute more sizes from inputs": compute_sizes_from_inputs,
    "fuse expressions": _by_rules(expressions.RULES),
}
FOLDING, BEFORE_PRECISION, PRECISION = "fold constants", "fuse epilogues", "choose precision"


def run_passes(graph: fx.Graph, after: str | None = None, until: str | None = None) -> fx.Graph:
    """From the one behind `after` to `until` itself. It changes the graph, and returns it."""
    names = list(PASSES)
    for name in names[names.index(after) + 1 if after else 0 : names.index(until) + 1 if until else None]:
        PASSES[name](graph)
    return graph


def finished(folded: fx.Graph, precision: str) -> fx.Graph:
    """A copy after the remaining passes."""
    return finish(nodes.copy_of(folded), precision)


def finish(graph: fx.Graph, precision: str) -> fx.Graph:
    for node in graph.nodes:
        facts(node).rotated = precision == "int8"
    return run_passes(graph, after=FOLDING)
