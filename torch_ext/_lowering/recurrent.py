"""Splits each layer of an LSTM or GRU into a linear layer over all steps, and the recurrence itself."""

import operator
from typing import Any

import torch
from torch import fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import describe, facts
from torch_ext._fx.nodes import require
from torch_ext._ir import engine
from torch_ext._library import ops

aten = torch.ops.aten


def _recurrent(node: fx.Node) -> None:
    values: Any = node.kwargs
    x, weights, layers = values["input"], list(values["params"]), values["num_layers"]
    first_states = list(values["hx"]) if isinstance(values["hx"], list | tuple) else [values["hx"]]
    directions, count = 2 if values["bidirectional"] else 1, 4 if values["has_biases"] else 2
    engine.require_constant(*weights)
    nodes.require_dtype(x, torch.float32)
    nodes.require_sure_rank(x)
    require(len(weights) == layers * directions * count, "it projects its state")
    require(not (values["train"] and values["dropout"]), "it has dropout")
    require(all(user.target is operator.getitem for user in node.users), "its results are used as a whole")

    def add(target: Any, *args: Any, sizes: Any = ()) -> fx.Node:
        return nodes.add_helper(node, target, *args, sizes=sizes, of=weights[0])

    def linear(source: fx.Node, weight: Any, bias: Any) -> fx.Node:
        gates = engine.add(node, "linear", [source], (*sequence, len(weight)), weight=weight, bias=bias)
        return describe(gates, gates, dtype=torch.float32, multiply_adds=0, label="linear")

    sequence, last_states = nodes.shape(x)[:2], []
    state = nodes.sizes(first_states[0])[1:]
    for layer in range(layers):
        own = range(layer * directions, (layer + 1) * directions)
        terms: Any = [[*weights[index * count : (index + 1) * count], None, None] for index in own]
        gates = [linear(x, w[0], w[2]) for w in terms]
        states = [
            add(aten.slice.Tensor, each, 0, own.start, own.stop, sizes=(directions, *state)) if layers > 1 else each
            for each in first_states
        ]
        biases = [w[3] for w in terms] if values["has_biases"] else None
        options = values["batch_first"], facts(node).int16
        results = add(ops.recurrence.default, gates, states, [w[1] for w in terms], biases, *options)
        describe(results, results, dtype=None, multiply_adds=facts(node).multiply_adds // layers)
        x = add(operator.getitem, results, 0, sizes=(*sequence, directions * terms[0][1].size(1)))
        last_states.append(
            [add(operator.getitem, results, index + 1, sizes=(directions, *state)) for index in range(len(states))]
        )
    outputs = [
        x,
        *(add(aten.cat.default, list(each)) if layers > 1 else each[0] for each in zip(*last_states, strict=True)),
    ]
    for user in list(node.users):
        output = outputs[user.args[1]]  # type: ignore[index]
        facts(output).shape = nodes.shape(user)
        nodes.replace(user, output)
    node.graph.erase_node(node)


RULES: nodes.Rules = {aten.lstm.input: _recurrent, aten.gru.input: _recurrent}
