"""Makes one trace of Dynamo's serve every batch size and length, 0 and 1 included.

Left to itself, Dynamo fixes each size until it has seen another, and always fixes 0 and 1. Here the caller's sizes are
symbols from the start. A question that the model's Python asks about one is guarded as usual. An operator asks
whether a size is 0 or 1 only to choose strides, so it is answered as for a larger size, and without a guard.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from torch_ext import _torch_compat as compat
from torch_ext._frontend.guards import compares_sizes
from torch_ext._frontend.process import replaced_here
from torch_ext._frontend.short_circuits import ends_false_anyway
from torch_ext._frontend.sizes import terms
from torch_ext._fx.errors import TooMuchArithmetic
from torch_ext._fx.layouts import tensors_in

LONGEST_QUESTION = 300  # terms
LOWEST_IMAGE_RANK = 4
# Their results have the same sizes however they answer an inequality, which only picks one of PyTorch's kernels.
PICK_A_KERNEL = re.compile(r"conv(_transpose)?\dd|batch_norm|embedding_bag")
# The sizes of their results depend on how an inequality is answered.
CLAMP = re.compile(r"slice|narrow|split|chunk|unfold|diag|range|pool|pad|stft|resize")
OPAQUE_RESULT = "opaque_result_"  # it begins the names of the inputs that an outline adds
_CALLERS = re.compile(r"L\['(args|kwargs)'\]")


def _is_free(path: str, sizes: Any, dim: int) -> bool:
    """An image keeps its other sizes until they vary, since arithmetic on them is slow to trace and hinders folding."""
    is_image = len(sizes) >= LOWEST_IMAGE_RANK and "." not in path  # a key-value cache is an attribute of an object
    return OPAQUE_RESULT in path or (bool(_CALLERS.search(path)) and (dim == 0 or not is_image))


@dataclass
class _Operator:
    """One whose fake kernel is running."""

    clamps: bool = False
    picks_a_kernel: bool = False
    is_python: bool = False  # it may branch on an answer, unless it has said that either will do
    was_answered: bool = False

    @classmethod
    def of(cls, name: str, target: Any, args: Any) -> "_Operator":
        index = (args[1] if isinstance(args[1], tuple) else [args[1]]) if name.strip("_").endswith("etitem") else ()
        has_bounds = any(isinstance(each, slice) and not (each.start is each.stop is None) for each in index)
        clamps = has_bounds or CLAMP.search(name) is not None
        return cls(clamps, PICK_A_KERNEL.fullmatch(name) is not None, inspect.isfunction(target))


class FreeSizes:
    """For one capture, in our turn. Without `frees`, it only bounds the arithmetic."""

    def __init__(self, frees: bool) -> None:
        self._frees = frees
        self._symbols: dict[tuple[Any, ...], Any] = {}
        self._operator: _Operator | None = None
        self._looks_ahead = False
        self._exceeded: TooMuchArithmetic | None = None
        self._general_answers: dict[Any, bool | None] = {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Raises TooMuchArithmetic if Dynamo meets sizes that would take it minutes to follow."""
        evaluate, make_sizes = ShapeEnv.evaluate_sym_node, getattr(ShapeEnv, compat.SIZES_OF_A_TENSOR)
        make_fake = compat.FakeTensorMode.from_tensor

        def fake_of(*args: Any, **kwargs: Any) -> Any:
            with self.for_bookkeeping():
                return make_fake(*args, **kwargs)

        try:
            with (
                replaced_here(compat.FakeTensorMode, "from_tensor", fake_of),
                replaced_here(ShapeEnv, "evaluate_sym_node", lambda *args, **k: self._answer(evaluate, *args, **k)),
                replaced_here(
                    ShapeEnv, compat.SIZES_OF_A_TENSOR, lambda *args, **k: self._sizes(make_sizes, *args, **k)
                ),
                # Dynamo loses track of a number that an operator reads from a tensor, as in full(size, x[0]).
                ShapeEnv().ignore_fresh_unbacked_symbols(),
            ):
                yield
        except compat.TorchDynamoException:  # it wraps what it catches in many ways
            if self._exceeded:
                raise self._exceeded from None
            raise

    def in_general(self, target: Any, args: Any, run: Callable[[], Any]) -> Any:
        """Runs an operator on fakes. It is told the truth if it cannot do without, as where a size of 1 broadcasts."""
        name = str(getattr(target, "__name__", target))
        is_exact = not self._frees or "squeeze" in re.findall("[a-z]+", name)
        with self.answering(None if is_exact else _Operator.of(name, target, args)) as operator:
            try:
                result = run()
                if not (operator and operator.was_answered) or result is None or tensors_in(result):
                    return result
            except Exception:
                if not (operator and operator.was_answered):
                    raise
        with self.answering(None):
            return run()

    @contextlib.contextmanager
    def answering(self, operator: "_Operator | None") -> Iterator["_Operator | None"]:
        before, self._operator = self._operator, operator
        try:
            yield operator
        finally:
            self._operator = before

    def for_bookkeeping(self) -> Any:
        """For the tracers' own questions about a fake tensor."""
        return self.answering(_Operator() if self._frees else None)

    def guard_smallest_sizes(self) -> None:
        """For Python that asks for strides, which may be others at a size of 0 or 1."""
        for size in self._symbols.values():
            bool(size >= 2)

    def _sizes(self, make: Any, environment: Any, sizes: Any, source: Any, context: Any, *args: Any, **k: Any) -> Any:
        path = compat.path_of(source)
        kinds = context.dynamic_sizes if self._frees else ()
        free = [dim for dim, kind in enumerate(kinds) if kind is DimDynamic.DYNAMIC or _is_free(path, sizes, dim)]
        if not free:
            return make(environment, sizes, source, context, *args, **k)
        result = list(map(sympy.Integer, sizes))
        for dim in free:
            # The layers of a cache share their symbols, so that each is traced as the one before it was.
            is_shared = len(sizes) >= LOWEST_IMAGE_RANK and OPAQUE_RESULT not in path
            key = (re.sub(r"\d+|\.\w+$", "", path) if is_shared else path, tuple(sizes), dim)
            if key not in self._symbols:
                self._symbols[key] = _symbol(environment, sizes[dim], source, dim)
            result[dim] = compat.original_expression(self._symbols[key])
        return result

    def _answer(self, evaluate: Any, environment: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        if self._exceeded or terms(compat.original_expression(node)) > LONGEST_QUESTION:
            self._exceeded = self._exceeded or TooMuchArithmetic("forward does too much arithmetic on sizes")
            raise self._exceeded
        if (operator := self._operator) is not None and node.pytype is bool and node.hint is not None:
            is_indifferent = not operator.is_python or any(args) or kwargs.get("fallback_value") is not None
            if compares_sizes(node.expr) and operator.picks_a_kernel:
                return node.hint
            may_guess = is_indifferent and not (operator.clamps and compares_sizes(node.expr))
            if may_guess and (answer := self._general_answer(environment, node.expr)) is not None:
                operator.was_answered = True
                return answer
        elif operator is None and node.pytype is bool and self._needs_no_answer():
            return True
        return evaluate(environment, node, *args, **kwargs)

    def _needs_no_answer(self) -> bool:
        """Looking at a variable may make Dynamo ask other questions."""
        if self._looks_ahead or not self._frees:
            return False
        self._looks_ahead = True
        try:
            return ends_false_anyway()
        finally:
            self._looks_ahead = False

    def _general_answer(self, environment: Any, question: Any) -> bool | None:
        """The one that holds whenever no size is below 2, if any does."""
        for symbol in question.free_symbols & compat.hints_of(environment).keys():
            if environment.var_to_range[symbol].upper < 2:  # it is better fixed than left to be 0 or 1
                environment.evaluate_expr(sympy.Eq(symbol, compat.hints_of(environment)[symbol]))
        if (question := environment.replace(question)) not in self._general_answers:
            self._general_answers[question] = compat.evaluate_from_two(environment, question)
        return self._general_answers[question]


def _symbol(environment: Any, size: int, source: Any, dim: int) -> torch.SymInt:
    """PyTorch declares its symbols positive, from which sympy would conclude that no tensor is empty."""
    make, sources = compat.symbolic_shapes.make_symbol, compat.dynamo_sources
    place = sources.TensorPropertySource(source, sources.TensorProperty.SIZE, dim)

    def nonnegative(kind: Any, index: int, **_: Any) -> sympy.Symbol:
        return make(kind, index, nonnegative=True, integer=True)

    with mock.patch.object(compat.symbolic_shapes, "make_symbol", nonnegative):
        symbol = environment.create_symbol(size, place, DimDynamic.DYNAMIC, None, do_not_specialize_zero_one=True)
    return environment.create_symintnode(symbol, hint=size, source=place)
