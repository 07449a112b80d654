"""Makes one copy of a chain that only moves whole rows, such as cutting an image into shifted windows.

The chain still runs, but on one number for each row. A gather then copies the rows by those numbers.
"""

from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._ir import engine

aten = torch.ops.aten
FEWEST_CHANNELS = 16  # with fewer, the numbers are nearly as much to move as the rows


def _last(node: Any) -> tuple[int, int]:
    return -1, len(nodes.shape(node)) - 1


# For each operator, whether a call leaves the last dimension alone.
KEEPS_ROWS: dict[Any, Any] = {
    aten.pad.default: lambda n, a: list(a["pad"][:2]) == [0, 0] and a["mode"] == "constant" and not a["value"],
    aten.roll.default: lambda n, a: a["dims"] and not set(a["dims"]) & set(_last(n)),
    aten.reshape.default: lambda n, a: nodes.shape(a["self"])[-1:] == nodes.shape(n)[-1:],
    aten.permute.default: lambda n, a: a["dims"][-1] in _last(n),
    aten.transpose.int: lambda n, a: not {a["dim0"], a["dim1"]} & set(_last(n)),
    aten.slice.Tensor: lambda n, a: a["dim"] not in _last(n),
}


def _moves_rows(node: Any) -> bool:
    if not nodes.calls(node, *KEEPS_ROWS) or not engine.is_float(nodes.first_input(node)) or not engine.is_float(node):
        return False
    return len(nodes.shape(node)) > 1 and bool(KEEPS_ROWS[node.target](node, node.kwargs))


def _continues(node: fx.Node) -> bool:
    return len(node.users) == 1 and _moves_rows(user := next(iter(node.users))) and nodes.first_input(user) is node


def _gather(end: fx.Node) -> fx.Node | None:
    if not _moves_rows(end) or _continues(end):
        return None
    chain = [end]
    while _moves_rows(source := nodes.first_input(chain[0])) and _continues(source):
        chain.insert(0, source)
    channels, rank = nodes.shape(end)[-1], len(nodes.shape(source))
    copies = sum(node.target in (aten.pad.default, aten.roll.default) or len(nodes.shape(node)) > 5 for node in chain)
    if copies < 2 or rank < 2 or not nodes.is_fixed(channels) or channels < FEWEST_CHANNELS:
        return None

    def add(like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = nodes.add_helper(end, target, *args, sizes=(*nodes.shape(like)[:-1], 1), of=end, **kwargs)
        return describe(node, node, dtype=torch.int64, elements=facts(like).elements // int(channels))

    # From 1 on, so that padding gives 0.
    sizes = [*(nodes.size_of(end, source, dim) for dim in range(rank - 1)), 1]
    ones = add(source, aten.flatten.using_ints, add(source, aten.ones.default, sizes, dtype=torch.int64), 0, rank - 2)
    numbers = add(source, aten.cumsum.default, ones, 0)
    for each in (ones, numbers):
        facts(each).shape = (facts(each).shape[0], 1)
    places = add(source, aten.reshape.default, numbers, sizes)
    for node in chain:
        changes = {"shape": [*nodes.arguments(node)["shape"][:-1], 1]} if node.target is aten.reshape.default else {}
        places = add(node, node.target, **{**node.kwargs, "self": places, **changes})
    places = add(end, aten.sub.Tensor, places, 1)
    indices = engine.add_glue(end, "select", [places], nodes.shape(end)[:-1], axis=-1, index=0)
    rows = engine.add_glue(end, "reshape", [source], axis=0, count=rank - 1, shape=[-1])
    return engine.add_glue(
        end, "gather", [rows], indices=[describe(indices, indices, dtype=torch.int64)], axis=0, out_of_range="zeros"
    )


RULES: nodes.Rules = dict.fromkeys(KEEPS_ROWS, _gather)
