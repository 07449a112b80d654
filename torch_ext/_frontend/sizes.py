"""Arithmetic on symbolic sizes: as code, and in a shorter form."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy  # type: ignore[import-untyped]

SIZES_TRIED = range(1, 4097)


def terms(expression: sympy.Basic) -> int:
    return sum(1 for _ in sympy.preorder_traversal(expression))


def integer_code(expression: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> str:
    """Raises KeyError for anything but integer arithmetic on the inputs' sizes."""
    if expression.is_Integer:
        return str(expression)
    if expression.is_Symbol:
        return names[expression]
    kind = type(expression).__name__
    if kind in ("CeilToInt", "FloorToInt") and type(expression.args[0]).__name__ == "IntTrueDiv":
        above, below = (integer_code(part, names) for part in expression.args[0].args)
        return f"({above} // {below})" if kind == "FloorToInt" else f"(0 - (0 - {above}) // {below})"
    parts = [integer_code(part, names) for part in expression.args]
    if kind in ("Max", "Min"):
        return f"{kind.lower()}([{', '.join(parts)}])"
    if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
        kind, parts = "Mul", parts[:1] * int(expression.args[1])
    operator = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"}[kind]
    return "(" + f" {operator} ".join(parts) + ")"


@dataclass(frozen=True)
class Staircase:
    """What strides and rounding up to a multiple make of a size, however many of them there are."""

    phase: int
    run: int
    rise: int
    base: int

    def __call__(self, size: Any) -> Any:
        return (size + self.phase) // self.run * self.rise + self.base


@lru_cache(maxsize=256)
def as_staircase(expression: sympy.Basic) -> Staircase | None:
    """One that agrees with an expression of one symbol at all SIZES_TRIED, if any does."""
    try:
        function = eval(f"lambda size: {integer_code(expression, dict.fromkeys(expression.free_symbols, 'size'))}")
        values = {size: function(size) for size in SIZES_TRIED}
    except (KeyError, ZeroDivisionError):
        return None
    edges = [size for before, size in itertools.pairwise(SIZES_TRIED) if values[size] != values[before]]
    if len(edges) < 2:
        return None
    edge, run, rise = edges[0], edges[1] - edges[0], values[edges[1]] - values[edges[0]]
    phase = -edge % run
    fit = Staircase(phase, run, rise, values[edge] - (edge + phase) // run * rise)
    return fit if all(fit(size) == value for size, value in values.items()) else None
