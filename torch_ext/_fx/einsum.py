"""Reads an einsum of two operands as a batched matrix multiplication."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Contraction:
    """Each string holds one label for each dimension."""

    left: str
    right: str
    result: str
    sizes: dict[str, Any]

    def swapped(self) -> "Contraction":
        return Contraction(self.right, self.left, self.result, self.sizes)

    @property
    def batch(self) -> str:
        return "".join(each for each in self.result if each in self.left and each in self.right)

    @property
    def rows(self) -> str:
        return "".join(each for each in self.result if each not in self.right)

    @property
    def columns(self) -> str:
        return "".join(each for each in self.result if each not in self.left)

    @property
    def summed(self) -> str:
        return "".join(each for each in self.left if each not in self.result)


def contraction(equation: str, shapes: Sequence[Sequence[Any]]) -> Contraction | None:
    """None for an einsum that broadcasts, takes a diagonal, or sums one operand alone."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if len(shapes) != 2:
        return None
    terms = given.split(",")
    # Equations have no digits, so those can label an ellipsis. It counts from its end.
    counts = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    digits = ["9876543210"[10 - count :] for count in (*counts, max(counts))]
    if not arrow:
        result = "..." + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    left, right, result = (term.replace("...", own) for term, own in zip((*terms, result), digits, strict=True))
    if any(
        len(set(term)) != len(shape) or len(term) != len(shape)
        for term, shape in zip((left, right), shapes, strict=True)
    ):
        return None
    sizes = dict(zip(left, shapes[0], strict=True))
    if any(sizes.setdefault(label, size) != size for label, size in zip(right, shapes[1], strict=True)):
        return None
    found = Contraction(left, right, result, sizes)
    return found if set(left) ^ set(right) <= set(result) else None
