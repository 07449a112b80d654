"""What a graph assumes of its inputs, and checks in each call."""

import re
from dataclasses import dataclass

import torch

from torch_ext._frontend.export import Capture

# The numbers of ATen's ScalarType, which saved files of every release rely on.
SCALAR_TYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32),
    torch.bfloat16,
)
ARITHMETIC_ON_SIZES = re.compile(r"(input_\d+\.size\(\d+\)|m(ax|in)\(\[|[\d ()+%,\]-]|//| \* )+")


@dataclass(frozen=True)
class InputChecks:
    """Each list but `margins` has an item for each input."""

    names: list[str]
    sizes: list[list[int]]  # -1 where any will do
    dtypes: list[list[int] | None]
    layouts: list[list[int] | None]
    margins: list[str]  # expressions that must not be negative
    description: str

    def lines(self) -> list[str]:
        if not all(map(ARITHMETIC_ON_SIZES.fullmatch, self.margins)):  # they may come from a file
            raise ValueError("a margin is no arithmetic on sizes")
        calls = []
        for index, (name, sizes, dtypes, order) in enumerate(
            zip(self.names, self.sizes, self.dtypes, self.layouts, strict=True)
        ):
            # Never empty: AOTInductor passes an empty list of sizes as None.
            margins = ", ".join(([] if index else self.margins) or ["0"])
            calls.append(f"check_sizes.default(input_{index}, {sizes!r}, [{margins}], {self.description!r})")
            calls += [f"check_dtype.default(input_{index}, {dtypes!r}, {name!r})"] * (dtypes is not None)
            calls += [f"check_layout.default(input_{index}, {order!r}, {name!r})"] * (order is not None)
        return [f"torch.ops.torch_ext.{call}" for call in calls]


def checks_of(capture: Capture) -> InputChecks:
    names, rules = capture.interface.names, capture.rules
    known = {index: each for index, each in capture.dtypes.items() if set(each) <= set(SCALAR_TYPES)}
    dtypes = [list(map(SCALAR_TYPES.index, known[index])) if index in known else None for index in range(len(names))]
    layouts = [capture.layouts.get(index) for index in range(len(names))]
    return InputChecks(names, rules.fixed, dtypes, layouts, rules.margins, rules.description)
