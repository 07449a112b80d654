"""Puts the conditions on a graph's sizes into a few words, for the error that refuses other sizes."""

from collections.abc import Mapping

import sympy  # type: ignore[import-untyped]

from torch_ext._frontend.sizes import SIZES_TRIED, integer_code

LONGEST = 70  # characters


def _spelt(fact: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> str:
    readable = {symbol: sympy.Symbol(name) for symbol, name in names.items()}
    with sympy.evaluate(False):
        if fact.is_Relational:
            return f" {fact.rel_op} ".join(str(side.xreplace(readable)) for side in fact.args)
        return str(fact.xreplace(readable))


def _as_range(facts: list[sympy.Basic], symbol: sympy.Symbol, name: str) -> str | None:
    """Of facts about one size. "" if they hold for all."""
    if not all(fact.is_Relational for fact in facts):
        return None
    tests = (f" {fact.rel_op} ".join(integer_code(side, {symbol: "size"}) for side in fact.args) for fact in facts)
    try:
        allowed = list(filter(eval(f"lambda size: {' and '.join(tests)}"), SIZES_TRIED))
    except ZeroDivisionError:
        return None
    if not allowed or allowed[-1] - allowed[0] + 1 != len(allowed):
        return None
    has_floor, has_ceiling = allowed[0] > SIZES_TRIED[0], allowed[-1] < SIZES_TRIED[-1]
    return f"{allowed[0]} <= " * has_floor + name * (has_floor or has_ceiling) + f" <= {allowed[-1]}" * has_ceiling


def in_words(facts: list[sympy.Basic], names: Mapping[sympy.Symbol, str], example: Mapping[sympy.Symbol, int]) -> str:
    """It follows the list of sizes."""
    words = [_spelt(fact, names) for fact in facts if len(fact.free_symbols) > 1]
    for symbol, name in names.items():
        if own := [fact for fact in facts if fact.free_symbols == {symbol}]:
            span = _as_range(own, symbol, name)
            words += [_spelt(fact, names) for fact in own] if span is None else [span] if span else []
    text = " and ".join(words)
    if len(text) > LONGEST:
        sizes = [str(size) for symbol, size in example.items() if any(symbol in fact.free_symbols for fact in facts)]
        return f", on the path that sizes of {' x '.join(sizes)} take"
    return f" where {text}" if text else ""
