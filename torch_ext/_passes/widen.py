"""Makes a bfloat16 or float16 model compute in float32.

Its matrices, its filters and its cache stay 16 bits wide in memory, and its results are rounded once.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import aliases, nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._fx.nodes import NARROW
from torch_ext._library import ops
from torch_ext._lowering import attention, elementwise, matmuls, views

aten = torch.ops.aten
CONVOLUTIONS = (
    *(aten.conv1d, aten.conv2d, aten.conv3d),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)
LAYERS = (aten.linear, aten.mm, aten.addmm, aten.matmul, aten.lstm, aten.gru, *CONVOLUTIONS)
MOVERS = (aten.cat, aten.clone, aten.embedding, aten.index_select, aten.index_copy, aten.index_put)  # beside the views
DEPEND_ON_DTYPE = (aten.nan_to_num, aten.nextafter, aten.frexp, aten.view_as_complex)
READ_NARROW_WEIGHTS = (aten._grouped_mm,)  # their lowering casts the rows


def _is_narrow(value: Any) -> bool:
    return (value.dtype if isinstance(value, Tensor) else nodes.dtype(value)) in NARROW


def _can_widen(node: fx.Node) -> bool:
    is_known = getattr(node.target, "namespace", None) == "aten" and nodes.packet(node) not in (
        *DEPEND_ON_DTYPE,
        *READ_NARROW_WEIGHTS,
    )
    is_plain = not (facts(node).pinned or facts(node).fence or nodes.draws(node) or nodes.written(node))
    is_sure = all(nodes.has_sure_dtype(each) for each in (node, *node.all_input_nodes) if nodes.dtype(each))
    if node.target in elementwise.CASTS and "dtype" in node.kwargs:
        is_sure = nodes.has_sure_dtype(node)
    return is_known and is_plain and is_sure and node.target is not aten.view.dtype and not nodes.is_size_query(node)


def _as_linear(node: fx.Node) -> fx.Node | None:
    """Only a linear layer reads 16-bit weights."""
    bias, source, weight, *factors = (
        [None, *node.kwargs.values()] if node.target is not aten.addmm.default else node.kwargs.values()
    )
    is_weight = isinstance(weight, Tensor) and weight.dim() == 2 and weight.dtype in NARROW and set(factors) <= {1}
    if not is_weight or not isinstance(source, fx.Node) or not matmuls.is_plain_linear(weight.t(), bias):  # type: ignore[union-attr]
        return None
    return nodes.add(node, aten.linear.default, source, weight.t(), bias)  # type: ignore[union-attr]


def _keep_absorbing(scores: fx.Node) -> None:
    """A mask's lowest float16 absorbs any score, as the lowest float32 does. That shows in a row with no key left."""
    mask = scores.kwargs["other"]
    if isinstance(mask, fx.Node) and nodes.dtype(mask) == torch.float32:
        options: dict[str, Any] = {"sizes": nodes.shape(mask), "of": mask}
        hidden = nodes.add_helper(scores, aten.eq.Scalar, mask, torch.finfo(torch.float16).min, **options)
        describe(hidden, hidden, dtype=torch.bool)
        lowest = torch.finfo(torch.float32).min
        nodes.update(scores, other=nodes.add_helper(scores, aten.masked_fill.Scalar, mask, hidden, lowest, **options))


class _Widener:
    def __init__(self) -> None:
        self._widened: dict[fx.Node, torch.dtype] = {}  # with the dtype that each had
        self._converted: dict[Any, Any] = {}

    def _to(self, dtype: torch.dtype, value: Any, before: fx.Node) -> Any:
        if value not in self._converted:
            if isinstance(value, Tensor):
                self._converted[value] = value.to(dtype)
            else:
                cast = nodes.add_helper(before, aten.to.dtype, value, dtype, sizes=nodes.shape(value), of=value)
                self._converted[value] = describe(cast, cast, dtype=dtype, memory=facts(value).memory)
        return self._converted[value]

    def _convert(self, node: fx.Node, stays_narrow: Any) -> None:
        """`stays_narrow` says of each argument's name whether its tensors may, or else is True if they all must."""

        def convert(name: Any, value: Any) -> Any:
            def one(leaf: Any) -> Any:
                if stays_narrow is True:
                    return (
                        self._to(self._widened[leaf], leaf, node)
                        if isinstance(leaf, fx.Node) and leaf in self._widened
                        else leaf
                    )
                if isinstance(leaf, torch.dtype) and leaf in NARROW:
                    return torch.float32
                return self._to(torch.float32, leaf, node) if _is_narrow(leaf) and name not in stays_narrow else leaf

            return fx.node.map_aggregate(value, one)

        node.args = convert(None, node.args)
        node.kwargs = {name: convert(name, value) for name, value in node.kwargs.items()}

    def _note_widened(self, node: fx.Node) -> None:
        if _is_narrow(node):
            self._widened[node], facts(node).dtype = facts(node).dtype, torch.float32  # type: ignore[assignment]
        elif nodes.dtype(node) is None:
            for user in node.users:
                if user.target is operator.getitem:
                    self._note_widened(user)

    def visit(self, node: fx.Node) -> None:
        if node.target is operator.getitem or nodes.is_size_query(node):
            return
        is_mover = nodes.packet(node) in MOVERS or (aliases.parents(node) and node.target not in elementwise.CASTS)
        if not _can_widen(node) or (is_mover and any(map(_is_narrow, nodes.leaves((node.args, node.kwargs))))):
            return self._convert(node, True)
        kept: tuple[str, ...] = ()
        if node.target is aten.linear.default and matmuls.is_plain_linear(*list(node.kwargs.values())[1:]):
            kept = ("weight",) if node.kwargs["weight"].numel() else ()  # type: ignore[union-attr]
        elif nodes.packet(node) in CONVOLUTIONS and isinstance(node.kwargs["weight"], Tensor):
            kept = ("weight",)
        elif node.target is aten.scaled_dot_product_attention.default and attention.takes_engine(node.kwargs):
            kept = ("key", "value") if nodes.has_sure_rank(node) else ()
        elif node.target in elementwise.CASTS:
            kept = ("self",) if node.target is not aten.to.dtype_layout or node.kwargs["dtype"] else ()
        was_float16 = nodes.dtype(node) == torch.float16
        self._convert(node, kept)
        self._note_widened(node)
        if (
            was_float16
            and node.target is aten.add.Tensor
            and all(nodes.packet(user) is aten.softmax for user in node.users)
        ):
            _keep_absorbing(node)


def widen(graph: fx.Graph) -> None:
    layers = [node for node in graph.nodes if nodes.packet(node) in LAYERS]
    leaves = [leaf for node in layers for leaf in nodes.leaves((node.args, node.kwargs))]
    dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor)}
    if dtypes.isdisjoint(NARROW):
        return
    # Layers of another dtype could take the mark from a node that is fused into them.
    for node in graph.nodes:
        facts(node).bfloat16 = dtypes == {torch.bfloat16}
    rules: dict[Any, nodes.Rule] = dict.fromkeys([aten.mm.default, aten.matmul.default, aten.addmm.default], _as_linear)
    nodes.apply_rules(graph, rules | {aten.cat.default: views.without_empty_parts})
    widener = _Widener()
    for node in list(graph.nodes):
        if node.op != "placeholder":
            widener.visit(node)
    nodes.remove_unused(graph)


def widen_other_filters(graph: fx.Graph) -> None:
    """Those of the convolutions that the engine has not taken, since only it reads 16 bits."""
    for node in graph.nodes:
        is_convolution = nodes.packet(node) in (*CONVOLUTIONS, ops.conv2d) and nodes.dtype(node) == torch.float32
        if is_convolution and isinstance(weight := node.kwargs["weight"], Tensor) and weight.dtype in NARROW:
            nodes.update(node, weight=weight.float())
