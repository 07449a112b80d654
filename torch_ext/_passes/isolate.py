"""Fences off the memory that the model writes to, reinterprets or returns, so that later passes need not care.

Those passes change layouts, drop copies and move nodes. That is invisible, except where two values share memory. So
such memory begins at an `own` node, which lays it out as PyTorch did, and the views and writes after it are pinned:
they run as the model wrote them, and so share what they shared there, at every size.
"""

import torch
from torch import Tensor, fx

from torch_ext._fx import aliases, nodes
from torch_ext._fx.errors import NotCapturable
from torch_ext._fx.facts import describe, facts
from torch_ext._lowering.resize import picks_pixels_by_layout

aten = torch.ops.aten
REINTERPRET = (aten.view.dtype, aten.view_as_complex.default)
WRITTEN, RETURNED = "the model writes to its memory in place", "the model returns a view of it"
DECIDES = "its layout decides the values of what reads it"


def own(input: Tensor, order: list[int]) -> Tensor:
    """The same values in memory of their own, with the dimensions in this order, outermost first."""
    if order == sorted(order) or input.dim() != len(order):
        return input.clone(memory_format=torch.contiguous_format)
    return own(input.permute(order), sorted(order)).permute([order.index(dim) for dim in sorted(order)])


def _pinned(node: fx.Node, reason: str) -> fx.Node:
    facts(node).pinned, facts(node).left = True, reason
    return node


def _owned(node: fx.Node, before: fx.Node, reason: str) -> fx.Node:
    with node.graph.inserting_before(before):
        result = node.graph.call_function(own, (node, list(facts(node).memory.order)))  # type: ignore[union-attr]
    return _pinned(describe(result, node, shares_memory=False, written=reason == WRITTEN), reason)


def _is_returned(node: fx.Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _bases(group: list[fx.Node], anchors: list[fx.Node], writers: list[fx.Node]) -> list[fx.Node]:
    """Where the group's memory begins, as far as the anchors can tell. The later it does, the less is pinned."""
    roots = [node for node in group if not aliases.parents(node)]
    if len(roots) > 1 or roots[0].op == "placeholder":
        return roots
    above_all = set.intersection(*(set(aliases.ancestors(anchor)) for anchor in anchors))
    for base in sorted(above_all, reverse=True):
        below = aliases.descendants(base)
        read_later = any(user > base for node in set(group) - set(below) for user in nodes.readers(node))
        is_plain = nodes.dtype(base) and nodes.has_sure_rank(base) and aliases.is_dense(base)
        if is_plain and not (writers and read_later):
            return [base]
    return roots


def _pin_in_place(bases: list[fx.Node], reason: str) -> list[fx.Node]:
    pinned: set[fx.Node] = set()
    for base in bases:
        if base.op != "placeholder":
            users, owner = list(base.users), _owned(base, base.next, reason)
            for user in users:
                nodes.substitute(user, {base: owner})
            base = owner
        pinned.update(aliases.descendants(base))
    return sorted(_pinned(node, reason) for node in pinned)


def _fence_readers(pinned: list[fx.Node], last_write: fx.Node) -> None:
    """A pass may move a reader, so each reads a node that stays put: a copy, if a write is still to come."""
    for node in pinned:
        for reader in nodes.readers(node):
            if reader.op == "output" or facts(reader).pinned or reader in pinned:
                continue
            if aliases.parents(reader) or nodes.written(reader):  # a view of other memory, such as `expand_as`
                _pinned(reader, WRITTEN)
                continue
            fence = nodes.add(reader, aten.clone.default if reader < last_write else aten.alias.default, node)
            nodes.substitute(reader, {node: describe(fence, node, shares_memory=False, fence=True)})


def _replay_for_outputs(bases: list[fx.Node], outputs: list[fx.Node]) -> None:
    """Nothing writes, so other readers keep the value in whatever layout is fastest."""
    graph = bases[0].graph
    end = graph.output_node()
    copies = {base: base if base.op == "placeholder" else _owned(base, end, RETURNED) for base in bases}
    below = {node for base in bases for node in aliases.descendants(base)} - set(bases)
    for node in sorted(below & {node for output in outputs for node in aliases.ancestors(output)}):
        with graph.inserting_before(end):
            copies[node] = _pinned(nodes.copy_into(graph, node, lambda source: copies.get(source, source)), RETURNED)
    nodes.substitute(end, copies)


def _variables(graph: fx.Graph, written: list[list[fx.Node]]) -> set[fx.Node]:
    """The nodes that cannot be computed ahead of the calls."""
    found = {node for node in graph.nodes if node.op == "placeholder" or nodes.varies(node)}
    found.update(node for group in written if sum(map(_is_returned, group)) > 1 for node in group)
    while True:
        count = len(found)
        for node in graph.nodes:
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        for group in written:
            if not found.isdisjoint([*group, *aliases.writers(group)]):
                found.update(group)
        if len(found) == count:
            return found


def _merged_inputs(groups: list[list[fx.Node]]) -> list[list[fx.Node]]:
    """The caller may pass one tensor twice, so a write to any input is a write to all."""
    given = [group for group in groups if any(node.op == "placeholder" and nodes.dtype(node) for node in group)]
    if not any(map(aliases.writers, given)):
        return groups
    return [sorted(node for group in given for node in group), *(group for group in groups if group not in given)]


def keep_layouts_that_decide_values(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if facts(node).pinned or not depends_on_layout(node):
            continue
        for source in node.all_input_nodes:
            if len(nodes.shape(source)) > 1 and facts(source).memory and not _is_given(source):
                nodes.substitute(node, {source: _owned(source, node, DECIDES)})


def depends_on_layout(node: fx.Node) -> bool:
    """Random numbers fill a tensor in the order of its memory, and nearest resizing picks its pixels by it."""
    return (nodes.draws(node) and not nodes.written(node)) or picks_pixels_by_layout(node)


def _is_given(node: fx.Node) -> bool:
    return node.op != "call_function" or facts(node).pinned


def isolate(graph: fx.Graph) -> None:
    groups = _merged_inputs(aliases.groups(graph))
    variables = _variables(graph, [group for group in groups if aliases.writers(group)])
    fences = []
    for group in groups:
        writers, outputs = aliases.writers(group), [node for node in group if _is_returned(node) and nodes.dtype(node)]
        targets = [node for writer in writers for node in nodes.written(writer) if node in group]
        reinterpreted = [nodes.first_input(node) for node in group if node.target in REINTERPRET]
        anchors = [*outputs, *targets, *reinterpreted]
        if variables.isdisjoint(group):  # `constants` runs the writes
            for node in group:
                facts(node).last_write = max(writers, default=node)
            if outputs:
                _replay_for_outputs(outputs if len(outputs) == 1 else _bases(group, outputs, []), outputs)
        elif writers or reinterpreted:
            pinned = _pin_in_place(_bases(group, anchors, writers), WRITTEN)
            if writers and any(map(aliases.is_undeclared, pinned)):  # TorchScript and export would drop the write
                raise NotCapturable("forward writes through a view that its operator does not declare")
            if writers and not all(
                nodes.has_sure_rank(node) for node in pinned if nodes.packet(node) in aliases.MAY_COPY
            ):
                raise NotCapturable("forward writes through a reshape of a tensor whose rank depends on a size")
            fences += [(pinned, writers[-1])] if writers else []
            for writer in writers:
                _pinned(writer, WRITTEN)
        elif outputs:
            _replay_for_outputs(_bases(group, anchors, []), outputs)
    for pinned, last_write in fences:
        _fence_readers(pinned, last_write)
    nodes.remove_unused(graph)


def owners_that_copy(graph: fx.Graph) -> set[fx.Node]:
    """Of a finished graph. The other `own` nodes may keep their argument's memory, if its layout is right."""
    result, claimed = set(), set()
    for node in graph.nodes:
        if node.target is not own:
            continue
        source = node.args[0]
        above = aliases.ancestors(source) if isinstance(source, fx.Node) else []
        roots = [each for each in above if not aliases.parents(each)]
        of_constant = not above or any(map(aliases.may_view_a_constant, above))
        foreign = any(root.op == "placeholder" or root.target is own or root in claimed for root in roots)
        read_too = facts(node).written and any(len(nodes.readers(each)) > 1 for each in above)
        if of_constant or foreign or read_too:
            result.add(node)
        else:
            claimed.update(roots)
    return result
