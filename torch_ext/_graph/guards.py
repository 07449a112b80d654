"""Finds out which input sizes take the same path through a model's Python as the example did.

Export's own guards will not do. It assumes, without a guard, that no size is 1, so a branch on
`x.size(0) == 1` leaves no trace in them. And operators add guards that only choose a layout.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor


class SizeLog:
    """Records each question about a symbolic size that the capture answers from the example."""

    def __init__(self) -> None:
        self.facts: list[sympy.Basic] = []
        self.symbols: list[list[Any]] = []  # for each input, its sizes before any was found to be fixed
        self._inside_operator = False
        self._squeezed: list[sympy.Basic] = []

    @contextlib.contextmanager
    def inside_operator(self) -> Iterator[None]:
        before, self._inside_operator = self._inside_operator, True
        try:
            yield
        finally:
            self._inside_operator = before

    def note_squeeze(self, sizes: Any) -> None:
        """The result's rank depends on whether these sizes are 1. That matters once Python asks for a shape."""
        self._squeezed += [sympy.Ne(size.node._expr, 1) for size in sizes if isinstance(size, torch.SymInt)]

    def note_shape_query(self) -> None:
        self.facts += self._squeezed
        self._squeezed = []

    @contextlib.contextmanager
    def watching(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        self.symbols = [
            [size.node._expr if isinstance(size, torch.SymInt) else size for size in x.shape] for x in inputs
        ]
        sizes: list[Any] = [size for x in inputs for size in x.shape]
        nodes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
        if not nodes:
            yield
            return
        environment: Any = nodes[0].shape_env
        evaluate = environment.evaluate_sym_node

        def record(node: Any, *args: Any, **kwargs: Any) -> Any:
            question = node._expr
            answer = evaluate(node, *args, **kwargs)
            if not self._inside_operator:
                is_condition = node.pytype is bool
                self.facts.append(
                    (question if answer else sympy.Not(question)) if is_condition else sympy.Eq(question, answer)
                )
            return answer

        environment.evaluate_sym_node = record
        try:
            yield
        finally:
            del environment.evaluate_sym_node
        # An operator's equalities can be baked into the graph, such as the number of pieces of a split.
        self.facts += [guard.expr for guard in environment.guards if isinstance(guard.expr, sympy.Eq)]


@dataclass
class SizeRules:
    """What `check_sizes` enforces."""

    fixed: list[list[int]]  # for each input; -1 where any size will do
    margins: list[str]  # integer expressions over the inputs' sizes that must not be negative
    description: str


def _integer_code(expression: sympy.Basic, names: dict[sympy.Symbol, str]) -> str:
    """Raises KeyError for anything but integer arithmetic on the inputs' sizes."""
    if expression.is_Integer:
        return str(expression)
    if expression.is_Symbol:
        return names[expression]
    parts = [_integer_code(part, names) for part in expression.args]
    kind = type(expression).__name__
    if kind in ("Max", "Min"):
        return f"{kind.lower()}([{', '.join(parts)}])"
    if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
        kind, parts = "Mul", parts[:1] * int(expression.args[1])
    operator = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"}[kind]
    return "(" + f" {operator} ".join(parts) + ")"


def _margins(fact: sympy.Basic, names: dict[sympy.Symbol, str]) -> list[str]:
    if isinstance(fact, sympy.And):
        return [margin for part in fact.args for margin in _margins(part, names)]
    templates = {
        sympy.Eq: ["{0} - {1}", "{1} - {0}"],
        sympy.Ne: ["({0} - {1}) * ({0} - {1}) - 1"],
        sympy.Ge: ["{0} - {1}"],
        sympy.Gt: ["{0} - {1} - 1"],
        sympy.Le: ["{1} - {0}"],
        sympy.Lt: ["{1} - {0} - 1"],
    }[type(fact)]
    return [template.format(*(_integer_code(side, names) for side in fact.args)) for template in templates]


def size_rules(log: SizeLog, inputs: dict[str, Tensor], captured: Sequence[Tensor]) -> SizeRules | None:
    """None if the user's own `inputs` break a rule that was found on the `captured` ones."""
    names: dict[sympy.Symbol, str] = {}
    values: dict[sympy.Symbol, int] = {}
    captured_values: dict[sympy.Symbol, int] = {}
    for (name, tensor), seen, symbols in zip(inputs.items(), captured, log.symbols, strict=True):
        for dim, symbol in enumerate(symbols):
            if isinstance(symbol, sympy.Symbol):
                names[symbol], values[symbol], captured_values[symbol] = (
                    f"{name}.size({dim})",
                    tensor.size(dim),
                    seen.size(dim),
                )
            elif symbol != tensor.size(dim):
                return None

    pinned: set[sympy.Symbol] = set()
    conditions: dict[sympy.Basic, list[str]] = {}
    for fact in dict.fromkeys(log.facts):
        if not fact.free_symbols or not fact.free_symbols <= names.keys():
            continue
        if isinstance(fact, sympy.Eq) and fact.lhs.is_Symbol and fact.rhs.is_Integer:
            pinned.add(fact.lhs)
            continue
        try:
            conditions[fact] = _margins(fact, names)
        except KeyError:
            pinned |= fact.free_symbols
    conditions = {fact: margins for fact, margins in conditions.items() if not fact.free_symbols <= pinned}
    if any(values[symbol] != captured_values[symbol] for symbol in pinned) or not all(
        fact.subs(values) for fact in conditions
    ):
        return None

    fixed = [
        [
            size if symbol in pinned or symbol not in names else -1
            for symbol, size in zip(symbols, tensor.shape, strict=True)
        ]
        for symbols, tensor in zip(log.symbols, inputs.values(), strict=True)
    ]
    shapes = [
        f"{name} of size [{', '.join('any' if size < 0 else str(size) for size in sizes)}]"
        for name, sizes in zip(inputs, fixed, strict=True)
    ]
    readable = {symbol: sympy.Symbol(name) for symbol, name in names.items()}
    with sympy.evaluate(False):
        facts = [
            f" {fact.rel_op} ".join(str(side.xreplace(readable)) for side in fact.args)
            if fact.is_Relational
            else str(fact.xreplace(readable))
            for fact in conditions
        ]
    description = ", ".join(shapes) + (" where " + " and ".join(facts) if facts else "")
    return SizeRules(fixed, [margin for margins in conditions.values() for margin in margins], description)
