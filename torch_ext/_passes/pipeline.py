"""The passes, in order."""

from collections.abc import Callable

from torch import fx

from torch_ext._passes.certainty import note_dtypes, note_ranks
from torch_ext._passes.constants import fold_constants
from torch_ext._passes.fake_quantization import join_quantizers
from torch_ext._passes.fuse import fuse, respell
from torch_ext._passes.isolate import isolate, keep_layouts_that_decide_values
from torch_ext._passes.lower import lower_layers
from torch_ext._passes.simplify import simplify
from torch_ext._passes.windows import lower_windows
from torch_ext._passes.writes import undo_writes

PASSES: list[Callable[[fx.Graph], None]] = [
    # Until `isolate` has run, no node may move and no layout may change.
    note_dtypes,
    note_ranks,
    undo_writes,
    isolate,
    keep_layouts_that_decide_values,
    fold_constants,
    join_quantizers,
    lower_windows,
    simplify,
    lower_layers,
    respell,
    fuse,
]


def run_passes(graph: fx.Graph) -> None:
    for each in PASSES:
        each(graph)
