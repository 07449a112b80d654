"""Writes the text of a program. docs/programs.md lists the operators and their fields."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._fx import nodes
from torch_ext._fx.facts import facts
from torch_ext._ir.format import FORMAT_VERSION

CONSTANT_FIELDS = (
    "weight",
    "weight_scale",
    "bias",
    "scale",
    "shift",
    "slopes",
    "statistics",
    "qparams",
    "output_qparams",
)


class Result:
    """Stands for a value that has no node."""


class ProgramWriter:
    """Collects the arguments of `run_program`. An operand is a node or a tensor that no earlier line has made."""

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self.constants: list[Tensor] = []
        self.sizes: list[fx.Node] = []
        self._lines = [f"torch_ext program {FORMAT_VERSION}"]
        self._values: dict[Any, int] = {}
        self._count = 0

    def add_input(self, value: Any) -> None:
        self.inputs.append(value)
        self._add("input padded=1" if isinstance(value, fx.Node) and facts(value).padded else "input", [value])

    def add_operator(self, kind: str, fields: Mapping[str, Any], results: Sequence[Any], name: str = "") -> None:
        """`results` stand for its results in later lines."""
        named = {"name": re.sub(r"[^\w.]", "_", name, flags=re.ASCII)} if name else {}
        self._add(self._line(kind, {**named, **fields}), results)

    def add_output(self, value: Any, order: Sequence[int] = ()) -> None:
        names = ("appends", "overwrites") if isinstance(value, fx.Node) else ()
        flags = {name: True for name in names if getattr(facts(value), name)}
        self._lines.append(self._line("output", {"inputs": value, "order": list(order), **flags}))

    def arguments(self) -> dict[str, Any]:
        if not self.inputs:  # the dispatcher needs one
            self.add_input(torch.zeros(()))
        text = "\n".join(self._lines)
        return {"program": text, "inputs": self.inputs, "weights": self.constants or None, "sizes": self.sizes or None}

    def _add(self, line: str, results: Sequence[Any]) -> None:
        self._lines.append(line)
        for result in results:
            self._values[result] = self._count
            self._count += 1

    def _line(self, kind: str, fields: Mapping[str, Any]) -> str:
        lists = {name: value if isinstance(value, list | tuple) else [value] for name, value in fields.items()}
        words = [
            f"{name}={','.join(self._item(name, each) for each in items)}" for name, items in lists.items() if items
        ]
        return " ".join([kind, *words])

    def _item(self, field: str, item: Any) -> str:
        if isinstance(item, fx.Node | Tensor | Result) and item in self._values:
            pass
        elif isinstance(item, Tensor):
            self.constants.append(item)
            self._add("constant", [item])
        elif not isinstance(item, fx.Node):
            return str(int(item) if isinstance(item, bool) else item).removeprefix("torch.")
        elif nodes.dtype(item) is not None:
            self.add_input(item)
        elif (
            field != "expression"
            and item.target is torch.ops.aten.sym_size.int
            and nodes.first_input(item) in self._values
        ):
            return f"%{self._values[nodes.first_input(item)]}.{item.kwargs['dim']}"
        else:
            self.sizes.append(item)
            self._add("size", [item])
        return f"%{self._values[item]}"
