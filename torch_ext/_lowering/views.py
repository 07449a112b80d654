"""Views and copies, which in the engine only change strides, and concatenation."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._fx.nodes import require
from torch_ext._ir import engine

aten = torch.ops.aten
FARTHEST_BOUND = 2**62  # PyTorch spells the lack of an end with a larger number


def _source(node: fx.Node) -> Any:
    engine.require_supported(source := nodes.first_input(node), node)
    return source


def _dim(node: fx.Node, name: str = "dim", rank: int | None = None) -> int:
    dim, rank = nodes.arguments(node)[name], rank or len(nodes.sizes(nodes.first_input(node)))
    require(isinstance(dim, int) and rank, "its dimension depends on a size, or it has none")
    return dim % rank


def reshaped(like: fx.Node, source: Any, shape: Any, axis: int = 0, count: int | None = None) -> fx.Node:
    """`count` dimensions from `axis` on, or else all of them, take this shape."""
    engine.require_integers(*shape)
    return engine.add_glue(like, "reshape", [source], axis=axis, count=count, shape=list(shape))


def permuted(like: fx.Node, source: Any, order: Any) -> fx.Node:
    return engine.add_glue(like, "permute", [source], order=[dim % len(order) for dim in order])


def expanded(like: fx.Node, source: Any, shape: Any) -> fx.Node:
    engine.require_integers(*shape)
    return engine.add_glue(like, "expand", [source], shape=list(shape))


def sliced(like: fx.Node, source: Any, axis: int, start: Any, end: Any, step: Any = 1) -> fx.Node:
    start, end = (
        None if isinstance(each, int) and each >= FARTHEST_BOUND and i else each for i, each in enumerate((start, end))
    )
    engine.require_integers(*(each for each in (start, end) if each is not None))
    require(isinstance(step, int) and step < 2**31, "its step depends on a size")
    return engine.add_glue(like, "slice", [source], axis=axis, start=start, end=end, step=step)


def sizes_of(like: fx.Node, value: Any) -> list[Any]:
    nodes.require_sure_rank(value)
    return [nodes.size_of(like, value, dim) for dim in range(len(nodes.sizes(value)))]


def _swapped(node: fx.Node, first: int, second: int) -> fx.Node:
    order = list(range(len(nodes.shape(node))))
    if order:
        order[first], order[second] = order[second], order[first]
    return permuted(node, _source(node), order)


def _movedim(node: fx.Node) -> fx.Node:
    order = list(range(len(nodes.shape(node))))
    order.insert(_dim(node, "destination"), order.pop(_dim(node, "source")))
    return permuted(node, _source(node), order)


def _flatten(node: fx.Node) -> fx.Node:
    start = _dim(node, "start_dim")
    return reshaped(node, _source(node), [-1], start, _dim(node, "end_dim") - start + 1)


def _squeeze(node: fx.Node) -> fx.Node:
    """A sure rank means that the sizes which decide it are fixed."""
    source, chosen = _source(node), nodes.arguments(node).get("dim")
    sizes = nodes.sizes(source)
    dims = range(len(sizes)) if chosen is None else chosen if isinstance(chosen, list | tuple) else [chosen]
    for dim in sorted((dim % len(sizes) for dim in dims if sizes and sizes[dim] == 1), reverse=True):
        source = reshaped(node, source, [], dim, 1)
    return source


def _select(node: fx.Node) -> fx.Node:
    engine.require_integers(node.kwargs["index"])
    return engine.add_glue(node, "select", [_source(node)], axis=_dim(node), index=node.kwargs["index"])


def _copy(node: fx.Node) -> Any:
    require(not facts(node).fence, "the model writes to its input in place")
    return _source(node)


def _concatenation(node: fx.Node) -> fx.Node:
    sources = nodes.arguments(node)["tensors"]
    engine.require_supported(node, *sources, dtypes=(nodes.dtype(node),) if nodes.dtype(node) in engine.DTYPES else ())  # type: ignore[arg-type]
    require({len(nodes.sizes(each)) for each in sources} == {len(nodes.shape(node))}, "its inputs differ in rank")
    return engine.add_glue(node, "concat", list(sources), axis=_dim(node, rank=len(nodes.shape(node))))


def _roll(node: fx.Node) -> fx.Node:
    result, shifts, dims = _source(node), *list(nodes.arguments(node).values())[1:]
    require(dims and all(isinstance(shift, int) for shift in shifts), "it rolls all elements, or by a size")
    for shift, dim in zip(shifts, dims, strict=True):
        size = nodes.size_of(node, nodes.first_input(node), dim)
        cut = nodes.add_number(node, operator.mod, -shift, size) if isinstance(size, fx.Node) else -shift % max(1, size)
        result = engine.add_glue(
            node, "concat", [sliced(node, result, dim, cut, None), sliced(node, result, dim, 0, cut)], axis=dim
        )
    return result


def _pad(node: fx.Node) -> fx.Node:
    result, values = _source(node), nodes.arguments(node)
    require(values.get("mode", "constant") == "constant", "it mirrors or repeats its border")
    require(not nodes.among(values["value"]), "its value depends on a size")
    engine.require_integers(*values["pad"])
    filler = torch.tensor(values["value"] or 0).to(nodes.dtype(node))
    return engine.add_glue(node, "pad", [result, filler], padding=list(values["pad"]))


def _repeat(node: fx.Node) -> fx.Node:
    result, repeats = _source(node), nodes.arguments(node)["repeats"]
    require(len(repeats) < engine.LARGEST_RANK, "it has too many dimensions")
    if added := len(repeats) - len(nodes.sizes(result)):
        result = reshaped(node, result, [1] * added, 0, 0)
    for dim, count in enumerate(repeats):
        result = result if count == 1 else _repeated(node, result, dim, count, dim)
    return result


def _repeated(like: fx.Node, source: Any, dim: int, count: Any, place: int) -> fx.Node:
    """A new dimension at `place`, of that size, is merged with `dim`."""
    shape = [-1] * len(nodes.shape(like))
    shape.insert(place, count)
    return reshaped(like, expanded(like, reshaped(like, source, [1], place, 0), shape), [-1], dim, 2)


GLUE: nodes.Rules = {
    aten.reshape.default: lambda n: reshaped(n, _source(n), n.kwargs["shape"]),
    aten.flatten.using_ints: _flatten,
    aten.unflatten.int: lambda n: reshaped(n, _source(n), n.kwargs["sizes"], _dim(n), 1),
    aten.unsqueeze.default: lambda n: reshaped(n, _source(n), [1], _dim(n, rank=len(nodes.shape(n))), 0),
    **dict.fromkeys([aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims], _squeeze),
    aten.permute.default: lambda n: permuted(n, _source(n), n.kwargs["dims"]),
    aten.transpose.int: lambda n: _swapped(n, n.kwargs["dim0"], n.kwargs["dim1"]),
    aten.swapaxes.default: lambda n: _swapped(n, n.kwargs["axis0"], n.kwargs["axis1"]),
    aten.t.default: lambda n: _swapped(n, 0, -1),
    aten.mT.default: lambda n: _swapped(n, -2, -1),
    aten.numpy_T.default: lambda n: permuted(n, _source(n), range(len(nodes.shape(n)))[::-1]),
    aten.movedim.int: _movedim,
    aten.slice.Tensor: lambda n: sliced(n, _source(n), _dim(n), n.kwargs["start"], n.kwargs["end"], n.kwargs["step"]),
    aten.select.int: _select,
    aten.expand.default: lambda n: expanded(n, _source(n), n.kwargs["size"]),
    **dict.fromkeys([aten.clone.default, aten.contiguous.default, aten.alias.default], _copy),
    aten.cat.default: _concatenation,
    aten.roll.default: _roll,
    **dict.fromkeys([aten.pad.default, aten.constant_pad_nd.default], _pad),
    aten.repeat.default: _repeat,
    aten.repeat_interleave.self_int: lambda n: _repeated(n, _source(n), _dim(n), n.kwargs["repeats"], _dim(n) + 1),
}


# Operators with several results, or of several steps, as the views above.


def _bounds(split: fx.Node, index: int) -> tuple[Any, Any] | None:
    source, pieces, dim = nodes.arguments(split).values()
    if nodes.among(pieces):
        return None
    if split.target is aten.split_with_sizes.default:
        fits = nodes.has_fixed_size(source, dim) and nodes.sizes(source)[dim] == sum(pieces)
        return (sum(pieces[:index]), sum(pieces[: index + 1])) if fits else None
    if not nodes.has_fixed_size(source, dim):
        return None
    size = nodes.sizes(source)[dim]
    length = pieces if split.target is aten.split.Tensor else math.ceil(int(size) / pieces)
    return index * length, min(int(size), (index + 1) * length)


def _piece(node: fx.Node) -> fx.Node | None:
    whole: Any = node.args[0]
    index: Any = node.args[1]
    if not isinstance(whole, fx.Node) or not nodes.has_sure_rank(whole) or index < 0:
        return None
    source: Any = nodes.first_input(whole)
    view: Any = None
    if nodes.calls(whole, aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default):
        view = (bounds := _bounds(whole, index)) and (aten.slice.Tensor, source, whole.kwargs["dim"], *bounds)
    elif nodes.calls(whole, aten.unbind.int) and nodes.has_fixed_size(source, nodes.arguments(whole)["dim"]):
        view = aten.select.int, source, whole.kwargs["dim"], index
    elif (
        nodes.calls(whole, aten.meshgrid.default, aten.meshgrid.indexing) and whole.kwargs.get("indexing", "ij") == "ij"
    ):
        if any(len(nodes.sizes(each)) != 1 for each in source):
            return None
        own = [nodes.sizes(each)[0] if dim == index else 1 for dim, each in enumerate(source)]
        shape = [-1 if dim == index else 1 for dim in range(len(source))]
        upright = nodes.add_helper(node, aten.reshape.default, source[index], shape, sizes=own, of=node)
        view = aten.expand.default, upright, [nodes.size_of(node, each, 0) for each in source]
    return nodes.add(node, *view) if view else None


def _stack(node: fx.Node) -> fx.Node:
    nodes.require_sure_rank(node)
    dim, sizes = _dim(node, rank=len(nodes.shape(node))), list(nodes.shape(node))
    sizes[dim] = 1
    parts = [
        nodes.add_helper(node, aten.unsqueeze.default, each, dim, sizes=sizes, of=each)
        for each in nodes.arguments(node)["tensors"]
    ]
    return nodes.add(node, aten.cat.default, parts, dim)


def _narrow(node: fx.Node) -> fx.Node | None:
    source, dim, start, length = nodes.arguments(node).values()
    is_inside = not nodes.among([start, length]) and start >= 0 and nodes.has_fixed_size(source, dim)
    return (
        nodes.add(node, aten.slice.Tensor, source, dim, start, start + length)
        if is_inside and nodes.has_sure_rank(node)
        else None
    )


def _glu(node: fx.Node) -> fx.Node | None:
    source, dim = nodes.arguments(node).values()
    if not (engine.is_float(source) and nodes.has_sure_rank(node) and nodes.has_fixed_size(source, dim)):
        return None
    half, like = int(nodes.shape(node)[dim]), {"sizes": nodes.shape(node), "of": node}
    values, gates = (nodes.add_helper(node, aten.slice.Tensor, source, dim, at, at + half, **like) for at in (0, half))
    return nodes.add(node, aten.mul.Tensor, values, nodes.add_helper(node, aten.sigmoid.default, gates, **like))


def without_empty_parts(node: fx.Node) -> fx.Node | None:
    """A cache begins as a vector with no elements, which `cat` ignores."""
    sources, dim = nodes.arguments(node).values()
    dtype = nodes.dtype(node)
    kept = [
        each
        for each in sources
        if nodes.sizes(each) != (0,)
        or not nodes.has_sure_sizes(each)
        or (each.dtype if isinstance(each, Tensor) else nodes.dtype(each)) != dtype
    ]
    is_same = kept and all(nodes.dtype(each) == dtype for each in kept)
    return (
        nodes.add(node, aten.cat.default, kept, dim)
        if is_same and (len(kept) < len(sources) or node.target is not aten.cat.default)
        else None
    )


DECOMPOSITIONS: nodes.Rules = {
    operator.getitem: _piece,
    aten.stack.default: _stack,
    aten.narrow.default: _narrow,
    aten.glu.default: _glu,
    **dict.fromkeys([aten.cat.default, aten.concat.default, aten.concatenate.default], without_empty_parts),
}
