"""Makes one copy of a chain that only moves whole pixels, such as cutting an image into shifted windows.

PyTorch still runs the chain, but on one number for each pixel. The engine then copies the pixels by those numbers.
"""

import operator
from functools import reduce
from typing import Any

import torch
from torch import fx

from torch_ext._passes import nodes, steps, views

aten = torch.ops.aten
FEWEST_CHANNELS = 16  # with fewer, the numbers are nearly as much to move as the pixels


def _last(node: Any) -> tuple[int, int]:
    return -1, len(nodes.shape(node)) - 1


# For each operator, whether a call leaves the last dimension alone.
KEEPS_PIXELS: dict[Any, Any] = {
    aten.pad.default: lambda n, a: list(a["pad"][:2]) == [0, 0] and a["mode"] == "constant" and not a["value"],
    aten.roll.default: lambda n, a: a["dims"] and not set(a["dims"]) & set(_last(n)),
    aten.reshape.default: lambda n, a: nodes.shape(a["self"])[-1:] == nodes.shape(n)[-1:],
    aten.permute.default: lambda n, a: a["dims"][-1] in _last(n),
    aten.transpose.int: lambda n, a: not {a["dim0"], a["dim1"]} & set(_last(n)),
    aten.slice.Tensor: lambda n, a: a["dim"] not in _last(n),
    aten.contiguous.default: lambda n, a: a["memory_format"] == torch.contiguous_format,
}


def _moves_pixels(node: Any) -> bool:
    if not nodes.calls(node, *KEEPS_PIXELS) or not steps.is_float(nodes.first_input(node)):
        return False
    return len(nodes.shape(node)) > 1 and bool(KEEPS_PIXELS[node.target](node, node.kwargs))


def _continues(node: fx.Node) -> bool:
    readers = nodes.readers(node)
    return len(readers) == 1 and _moves_pixels(readers[0]) and nodes.first_input(readers[0]) is node


def _numbered(like: fx.Node, source: fx.Node) -> fx.Node:
    """The pixels' numbers, from 1 on, so that padding gives 0."""

    def add(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = steps.add_helper(like, target, *args, **kwargs)
        node.meta |= {"dtype": torch.int32, "elements": 0}
        return node

    sizes = [add(aten.sym_size.int, source, dim) for dim in range(len(nodes.shape(source)) - 1)]
    end = add(operator.add, reduce(lambda a, b: add(operator.mul, a, b), sizes), 1)
    return add(aten.reshape.default, add(aten.arange.start, 1, end, dtype=torch.int32), [*sizes, 1])


def _gather(end: fx.Node) -> fx.Node | None:
    if not _moves_pixels(end) or _continues(end) or len(nodes.shape(end)) > 4:
        return None
    chain = [end]
    while _moves_pixels(source := nodes.first_input(chain[0])) and _continues(source):
        chain.insert(0, source)
    channels, rank = nodes.shape(end)[-1], len(nodes.shape(source))
    is_ours = nodes.is_ours(views.behind_permute(source) if rank == 4 else source) and rank <= 4
    copies = sum(node.target in (aten.pad.default, aten.roll.default) or len(nodes.shape(node)) > 4 for node in chain)
    if not is_ours or copies < 2 or not nodes.is_fixed(channels) or channels < FEWEST_CHANNELS:
        return None
    if any(user.target is aten.sym_numel.default for node in chain for user in node.users):
        return None
    places = _numbered(chain[0], source)
    for node in chain:
        changes = {"shape": [*nodes.arguments(node)["shape"][:-1], 1]} if node.target is aten.reshape.default else {}
        sizes = (*nodes.shape(node)[:-1], 1)
        places = steps.add_helper(node, node.target, sizes=sizes, **{**node.kwargs, "self": places, **changes})
        places.meta |= {"dtype": torch.int32, "elements": node.meta.get("elements", 0) // int(channels)}
        for query in filter(nodes.is_size_query, list(node.users)):
            if query.kwargs["dim"] in _last(node):
                nodes.replace(query, int(channels))
            else:
                query.replace_input_with(node, places)
    pixels = views.permuted(end, source, views.TO_FIRST) if rank == 4 else source
    if len(nodes.shape(end)) < 4:
        return steps.add_step(end, "gather", [pixels, places])
    image = [nodes.shape(end)[dim] for dim in views.TO_FIRST]
    step = steps.add_step(end, "gather", [pixels, views.permuted(end, places, views.TO_FIRST)], image)
    return views.permuted(end, step, views.TO_LAST)


def _move_or_cancel(node: fx.Node) -> fx.Node | None:
    return views.cancel_views(node) or _gather(node)


RULES: dict[Any, nodes.Rule] = dict.fromkeys([*KEEPS_PIXELS, aten.unsqueeze.default], _move_or_cancel)
