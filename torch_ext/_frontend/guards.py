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

from torch_ext import _torch_compat as compat
from torch_ext._frontend.size_messages import in_words
from torch_ext._frontend.sizes import as_staircase, integer_code, terms
from torch_ext._fx.errors import TooMuchArithmetic

# Terms in a size's expression. Each padding that depends on the size triples them, and export's time with them.
LONGEST_KEPT = 12
LONGEST_AFFORDABLE = 48
LONGEST_POLYNOMIAL = 400  # sums and products of such sizes cost little, as where a detector joins its scales


def _only_chooses_layout(question: sympy.Basic, answer: bool | None) -> bool:
    """True unless an operator finds two sizes equal. Strides are told from sizes by their max(1, size)."""
    finds_equal = isinstance(question, sympy.Eq if answer else sympy.Ne)
    parts = sympy.preorder_traversal(question)
    return answer is not None and (not finds_equal or any(type(x).__name__ == "Max" and 1 in x.args for x in parts))


def compares_sizes(question: sympy.Basic) -> bool:
    """An inequality with no product of sizes, which would make it one of offsets in memory."""
    if isinstance(question, sympy.Lt) and question.rhs == 2:  # how a test for contiguity skips a dimension
        return False
    return isinstance(question, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge) and all(
        sum(bool(factor.free_symbols) for factor in product.args) < 2 for product in question.atoms(sympy.Mul)
    )


class SizeLog:
    """Records each question about a symbolic size that the capture answers from the example.

    With `general`, an operator that has a path for any sizes takes it, though the example's happen to be 1 or equal.
    """

    def __init__(self, general: bool) -> None:
        self.general = general
        self.pretended = False  # some operator was sent along that path
        self.decompositions = 0  # calls of linear algebra, which raises for some values
        self.facts: list[sympy.Basic] = []
        self.symbols: list[list[Any]] = []  # for each input, its sizes before any was found to be fixed
        self.identities: list[sympy.Basic] = []  # facts that held at every size tried
        self._inputs: dict[sympy.Symbol, torch.SymInt] = {}
        self._inside_operator = False
        self._slicing = self._squeezing = False
        self._behind_shapes: list[sympy.Basic] = []  # facts that matter once Python asks for a shape
        self._behind_ranks: list[sympy.Basic] = []

    @contextlib.contextmanager
    def inside_operator(self, slicing: bool, squeezing: bool) -> Iterator[None]:
        """A slice's size depends on whether its bounds lie inside the tensor."""
        before = self._inside_operator, self._slicing, self._squeezing
        self._inside_operator, self._slicing, self._squeezing = True, slicing, squeezing
        try:
            yield
        finally:
            self._inside_operator, self._slicing, self._squeezing = before

    def note_squeeze(self, sizes: Any) -> None:
        """The result's rank depends on whether these sizes are 1."""
        self._behind_ranks += [
            sympy.Ne(compat.original_expression(size), 1) for size in sizes if isinstance(size, torch.SymInt)
        ]

    def note_rank_query(self) -> None:
        self.facts += self._behind_ranks
        self._behind_ranks = []

    def note_shape_query(self) -> None:
        self.note_rank_query()
        self.facts += self._behind_shapes
        self._behind_shapes = []

    @property
    def leaves_slices_free(self) -> bool:
        """True if no rule keeps the bounds of some slice inside its tensor."""
        return not set(self._behind_shapes) <= set(self.facts)

    def shortened(self, size: Any) -> Any:
        """An equal size with a shorter expression, or else the size itself."""
        expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        symbol, *others = expression.free_symbols or [None]
        if others or symbol not in self._inputs or terms(expression) <= LONGEST_KEPT:
            return size
        if (staircase := as_staircase(expression)) is None:
            return size
        short = staircase(self._inputs[symbol])
        self.identities.append(sympy.Eq(expression, short.node.expr, evaluate=False))
        return short

    @staticmethod
    def check_affordable(sizes: Any) -> None:
        for whole in (size.node.expr for size in sizes if isinstance(size, torch.SymInt)):
            longest = max(map(terms, whole.atoms(sympy.Function)), default=0)
            if longest > LONGEST_AFFORDABLE or terms(whole) > LONGEST_POLYNOMIAL:
                raise TooMuchArithmetic("forward does too much arithmetic on sizes to be followed as a whole")

    @contextlib.contextmanager
    def watching(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        self.symbols = [
            [compat.original_expression(size) if isinstance(size, torch.SymInt) else size for size in x.shape]
            for x in inputs
        ]
        sizes: list[Any] = [size for x in inputs for size in x.shape]
        self._inputs = {compat.original_expression(size): size for size in sizes if isinstance(size, torch.SymInt)}
        if not self._inputs:
            yield
            return
        environment: Any = next(iter(self._inputs.values())).node.shape_env
        evaluate = environment.evaluate_sym_node
        # An operator that gets two answers to one question can loop for ever, as `view` does to drop a size of 1.
        answered: set[sympy.Basic] = set()

        def record(node: Any, *args: Any, **kwargs: Any) -> Any:
            question = compat.original_expression(node)
            if self._slicing and node.hint is not None and compares_sizes(question):
                self._behind_shapes.append(question if node.hint else sympy.Not(question))
            if self._inside_operator and node.pytype is bool and _only_chooses_layout(question, node.hint):
                return node.hint  # export would first try to prove it, which can take seconds
            general_answer = kwargs.get("fallback_value")
            may_pretend = self._inside_operator and self.general and not self._squeezing and question not in answered
            if may_pretend and None not in (general_answer, node.hint) and node.expr.free_symbols:
                self.pretended |= node.hint != general_answer
                return general_answer
            answer = evaluate(node, *args, **kwargs)
            answered.add(question)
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
    margins: list[str]  # integer expressions over the sizes of `input_0` and so on, which must not be negative
    description: str

    def takes(self, inputs: Sequence[Tensor]) -> bool:
        for x, sizes in zip(inputs, self.fixed, strict=True):
            if x.dim() != len(sizes) or any(0 <= size != given for size, given in zip(sizes, x.shape, strict=True)):
                return False
        return self.allows([x.shape for x in inputs])

    def allows(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Only the margins are tested."""
        inputs = {f"input_{index}": torch.empty(shape, device="meta") for index, shape in enumerate(shapes)}
        return all(eval(margin, inputs) >= 0 for margin in self.margins)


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
    return [template.format(*(integer_code(side, names) for side in fact.args)) for template in templates]


def size_rules(log: SizeLog, inputs: dict[str, Tensor], captured: Sequence[Tensor]) -> SizeRules | None:
    """None if the user's own `inputs` break a rule that was found on the `captured` ones."""
    names: dict[sympy.Symbol, str] = {}
    values: dict[sympy.Symbol, int] = {}
    captured_values: dict[sympy.Symbol, int] = {}
    code: dict[sympy.Symbol, str] = {}  # the model's own names are shown, and never run
    for index, ((name, tensor), seen, symbols) in enumerate(zip(inputs.items(), captured, log.symbols, strict=True)):
        for dim, symbol in enumerate(symbols):
            if isinstance(symbol, sympy.Symbol):
                names[symbol], code[symbol] = f"{name}.size({dim})", f"input_{index}.size({dim})"
                values[symbol], captured_values[symbol] = tensor.size(dim), seen.size(dim)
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
            conditions[fact] = _margins(fact, code)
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
    description = ", ".join(shapes) + in_words(list(conditions), names, values)
    checked = [*conditions.values(), *(_margins(fact, code) for fact in dict.fromkeys(log.identities))]
    return SizeRules(fixed, [margin for margins in checked for margin in margins], description)
