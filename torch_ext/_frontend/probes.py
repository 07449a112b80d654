"""Tries a graph on inputs unlike the example, to find what it assumed without a trace in the graph.

Python can ask a tensor for its dtype or strides, or do things with a size that no guard sees. The graph then holds
one answer's path. Inputs for which the model gives another result are refused in each later call.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from torch_ext._frontend.export import Capture
from torch_ext._frontend.interface import with_slots
from torch_ext._frontend.observe import agree, cloned
from torch_ext._frontend.process import quietly
from torch_ext._frontend.seeding import evaluate_seeded, seeded
from torch_ext._fx import aliases
from torch_ext._fx.errors import NotCapturable
from torch_ext._fx.layouts import in_order, memory_order
from torch_ext._fx.nodes import NARROW

DTYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
DTYPE_QUESTIONS = (
    *(Tensor.dtype.__get__, Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex),  # type: ignore[attr-defined]
    *(torch.is_complex, Tensor.type, Tensor.element_size, Tensor.itemsize.__get__, Tensor.is_signed),  # type: ignore[attr-defined]
    *(torch.result_type, Tensor.new_tensor, Tensor.new),
)
LAYOUT_QUESTIONS = (Tensor.is_contiguous, Tensor.stride, Tensor.dim_order, Tensor.storage_offset)
ALL_QUESTIONS = (*DTYPE_QUESTIONS, *LAYOUT_QUESTIONS)
SAME, SAME_IN_16_BITS = 1e-4, 0.05  # of the largest value: both sides run PyTorch's kernels


class _SameAnswers(Exception):
    """All that the model asked was answered as for the example, so the rest of the run would show nothing."""


class _Questions(TorchFunctionMode):
    """Records the answers to some questions. Given the example's, it ends the run once they have all come again."""

    def __init__(self, questions: tuple[Any, ...], expected: list[Any] | None = None) -> None:
        super().__init__()
        self.questions, self.expected = questions, expected
        self.answers: list[tuple[Any, Any]] = []  # each with its question

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Sizes depend on the dtype that is reinterpreted.
        reinterprets = self.questions is ALL_QUESTIONS and func is Tensor.view and result.dtype != args[0].dtype
        if func in self.questions or reinterprets:
            answer = args[0].dtype if reinterprets else result.dtype if isinstance(result, Tensor) else result
            self.answers.append((func, answer))
            if self.answers == self.expected:
                raise _SameAnswers
        return result


class Prober:
    """`part` holds the graph before any pass."""

    def __init__(self, model: torch.nn.Module, part: Capture, given: list[Tensor]) -> None:
        self.model, self.part, self.given = model, part, given

    def _eager(self, tensors: list[Tensor]) -> list[Tensor]:
        """The outputs, and then the inputs, to which the model may have written."""
        return [*self._outputs(inputs := cloned(tensors)), *inputs]

    def _outputs(self, inputs: list[Tensor]) -> list[Tensor]:
        with seeded():
            return with_slots(self.part.interface.call(self.model, inputs))[1]

    def _agrees(self, tensors: list[Tensor]) -> bool | None:
        """None if the model or the graph raises, so that no result can be wrong."""
        try:
            expected = self._eager(tensors)
            actual = [*evaluate_seeded(self.part.graph, inputs := cloned(tensors)), *inputs]
        except Exception:  # the model's own errors can be of any type
            return None
        return agree(actual, expected, SAME)

    def _answers(self, questions: tuple[Any, ...]) -> list[Any]:
        with _Questions(questions) as asked:
            self._eager(self.given)
        return asked.answers

    def _holds(self, tensors: list[Tensor], questions: tuple[Any, ...], answers: list[Any]) -> bool | None:
        try:
            with _Questions(questions, answers):
                self._eager(tensors)
        except _SameAnswers:
            return True
        except Exception:  # the model refuses these inputs
            return None
        # An example of zeros could hide a difference.
        verdicts = [self._agrees(tensors), self._agrees([_varied(tensor) for tensor in tensors])]
        return False not in verdicts

    def _holds_in_accepted_layouts(self, tensors: list[Tensor], answers: list[Any]) -> bool | None:
        verdict = self._holds(tensors, ALL_QUESTIONS, answers)
        if not verdict or all(question not in LAYOUT_QUESTIONS for question, _ in answers):
            return verdict
        return all(
            self._holds(others, ALL_QUESTIONS, answers) is not False
            for index in range(len(tensors))
            if index not in self.part.layouts
            for others in _in_other_layouts(tensors, index)
        )

    def refuse_dtypes(self) -> None:
        """A dtype decides whether a conversion copies, and so can change strides too."""
        if not (answers := self._answers(ALL_QUESTIONS)):
            return
        verdicts: dict[Any, bool | None] = {}
        for index, tensor in enumerate(self.given):
            alike = tuple(other for other, x in enumerate(self.given) if x.dtype == tensor.dtype)
            accepted = [tensor.dtype]
            for dtype in (dtype for dtype in DTYPES if dtype != tensor.dtype):
                for changed in {(index,), alike} - {key for key, each in verdicts if each == dtype}:
                    tensors = [x.to(dtype) if other in changed else x for other, x in enumerate(self.given)]
                    verdicts[changed, dtype] = self._holds_in_accepted_layouts(tensors, answers)
                found = verdicts[(index,), dtype], verdicts[alike, dtype]
                # What the model refuses, so do we. It may take a narrow float under autocast, though.
                works = True in found or dtype in NARROW
                accepted += [dtype] if works and False not in found else []
            if len(accepted) < len(DTYPES):
                self.part.dtypes[index] = accepted

    def _sharing(self, tensors: list[Tensor], watched: set[fx.Node]) -> list[Any]:
        found = []

        def visit(node: fx.Node, values: dict[fx.Node, Any]) -> None:
            if node in watched:
                found.append(aliases.memory_of(node, values).shared_with)

        with contextlib.suppress(RuntimeError):
            evaluate_seeded(self.part.graph, cloned(tensors), visit)
        return found

    def refuse_layouts(self, watched: set[fx.Node]) -> None:
        """`watched` are the nodes for which it matters whether they copy."""
        answers = self._answers(LAYOUT_QUESTIONS)
        if answers and self._agrees(self.given) is False:  # capture answers for contiguous tensors
            raise NotCapturable("forward depends on a tensor's strides")
        if any(question is Tensor.storage_offset for question, _ in answers):
            raise NotCapturable("forward asks for a tensor's storage offset")
        if answers and (larger := self._without_sizes_of_one()):
            Prober(self.model, self.part, larger).refuse_layouts(set())
        sharing = self._sharing(self.given, watched) if watched else []
        for index, tensor in enumerate(self.given if answers or watched else []):
            for tensors in _in_other_layouts(self.given, index):
                if (answers and self._holds(tensors, LAYOUT_QUESTIONS, answers) is False) or (
                    watched and self._sharing(tensors, watched) != sharing and self._agrees(tensors) is not None
                ):
                    self.part.layouts[index] = list(memory_order(tensor))

    def _without_sizes_of_one(self) -> list[Tensor] | None:
        """Those make several layouts alike. None if no such size is free."""
        shapes = [
            [2 if size == 1 and fixed < 0 else size for size, fixed in zip(x.shape, sizes, strict=True)]
            for x, sizes in zip(self.given, self.part.rules.fixed, strict=True)
        ]
        larger = None if shapes == [list(x.shape) for x in self.given] else self._at_sizes(shapes)
        return larger if larger and self._agrees(larger) else None

    def _at_sizes(self, shapes: list[list[int]]) -> list[Tensor] | None:
        """None if the graph's rules refuse them."""
        return list(map(_resized, self.given, shapes)) if self.part.rules.allows(shapes) else None

    def check_identities(self) -> None:
        """A graph cannot tell whether two arguments are one object."""
        firsts: dict[Any, int] = {}
        places = [firsts.setdefault((x.shape, x.dtype), index) for index, x in enumerate(self.given)]
        if len(firsts) == len(places):
            return

        def results(passed: Any) -> list[Tensor]:
            own = cloned(self.given)
            return self._outputs([passed(own[place]) for place in places])

        try:
            same, apart = results(lambda x: x), results(Tensor.detach)
        except Exception:  # the model refuses these inputs
            return
        is_narrow = any(x.dtype in NARROW for x in same)
        if not agree(same, apart, SAME_IN_16_BITS if is_narrow else SAME):
            raise NotCapturable("its result depends on whether two arguments are the same tensor")

    def _agrees_when_grown(self, dims: set[tuple[int, int]]) -> bool | None:
        """None if the model takes none of the sizes that are tried."""
        for step in (1, 2, 8, 32):
            shapes = [
                [size + step * ((index, dim) in dims) for dim, size in enumerate(x.shape)]
                for index, x in enumerate(self.given)
            ]
            if (larger := self._at_sizes(shapes)) and (verdict := self._agrees(larger)) is not None:
                return verdict
        return None

    def unsound_dims(self) -> set[tuple[int, int]]:
        """The (input, dimension) pairs that the rules leave free, but that the graph does not follow."""
        free = {
            (index, dim)
            for index, (x, sizes) in enumerate(zip(self.given, self.part.rules.fixed, strict=True))
            for dim, size in enumerate(sizes)
            if size < 0 and x.size(dim) > 1  # a batch of one has been tried already, as the capture had two
        }
        if not free or (verdict := self._agrees_when_grown(free)):
            return set()
        by_position = [{pair for pair in free if pair[1] == dim} for dim in {dim for _, dim in free}]
        unsound = set(itertools.chain(*(dims for dims in by_position if self._agrees_when_grown(dims) is False)))
        return unsound or (free if verdict is False else set())


def _varied(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor).copy_(torch.arange(tensor.numel()).view(tensor.shape) * 7 % 11)


def _resized(tensor: Tensor, shape: list[int]) -> Tensor:
    """It repeats the tensor's own values, which may be ids or a mask, and keeps its layout."""
    order = memory_order(tensor)
    for dim, size in enumerate(shape):
        tensor = tensor.index_select(dim, torch.arange(size) % tensor.size(dim)) if size > tensor.size(dim) else tensor
    return in_order(tensor, order)


def _in_other_layouts(tensors: list[Tensor], index: int) -> Iterator[list[Tensor]]:
    dims = tuple(range(tensors[index].dim()))
    for order in {dims, (0, *dims[2:], 1), dims[::-1]} if len(dims) > 1 else ():
        yield [*tensors[:index], in_order(tensors[index], order), *tensors[index + 1 :]]


def probe(model: torch.nn.Module, part: Capture, given: list[Tensor], watched: set[fx.Node]) -> set[tuple[int, int]]:
    """Adds the dtypes and layouts to refuse to `part`. Returns the dimensions that must be fixed, if any."""
    prober = Prober(model, part, given)
    with quietly():
        if unsound := prober.unsound_dims():
            return unsound
        prober.check_identities()
        prober.refuse_layouts(watched)
        prober.refuse_dtypes()
    return set()
