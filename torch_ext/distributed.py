"""Splits one batch over the ranks of a `torch.distributed` group.

Every rank makes the same calls. The root passes tensors and gets the result; the others pass None and get None.
Descriptions and models travel as pickles, so the ranks must trust each other.
"""

import datetime
import os
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ext import functional
from torch_ext._torch_compat import pytree

__all__ = ["SplitModel", "conv2d", "init"]

# A rank's share travels in up to this many pieces, so that one is computed while the next is on the wire.
_PIECES = 4


def init(timeout: datetime.timedelta = datetime.timedelta(minutes=5)) -> None:
    """Starts the default group under `torchrun` or Open MPI's `mpirun`. Alone, it does nothing."""
    if "RANK" in os.environ:
        dist.init_process_group("gloo", timeout=timeout)
    elif "OMPI_COMM_WORLD_RANK" in os.environ:
        if dist.is_mpi_available():
            dist.init_process_group("mpi")
            return
        rank, size, local = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        if local < size and "MASTER_ADDR" not in os.environ:
            raise RuntimeError(
                "torch_ext: the ranks are on several machines; pass `-x MASTER_ADDR=<rank 0's host>` to mpirun"
            )
        address = f"tcp://{os.environ.get('MASTER_ADDR', '127.0.0.1')}:{os.environ.get('MASTER_PORT', '29500')}"
        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=size, timeout=timeout)


class _Team:
    """The ranks of a group by their global numbers, the root first."""

    def __init__(self, root: int, group: Any) -> None:
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"torch_ext.distributed: rank {dist.get_rank()} is not in the group, and must not call")
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD) if dist.is_initialized() else [0]
        if root not in ranks:
            raise ValueError(f"torch_ext.distributed: root must be one of the group's global ranks {ranks}, got {root}")
        self.root, self.group = root, group
        self.ranks = [root, *(rank for rank in ranks if rank != root)]
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.is_root = self.rank == root

    def job_from_root(self, make: Callable[[], Any]) -> Any:
        """Like `from_root`, for the user's objects. If any rank cannot unpickle them, every rank raises."""
        if len(self.ranks) == 1:
            return make()
        made: list[Any] = []

        def pickled() -> bytes:
            made.append(make())
            return pickle.dumps(made[0])

        message, error = self.from_root(pickled), None
        try:
            made = made or [pickle.loads(message)]
        except Exception as caught:  # unpickling runs any code
            error = caught
        self.raise_if_any_failed(error, "could not unpickle the root's job")
        return made[0]

    def from_root(self, make: Callable[[], Any]) -> Any:
        """What `make` returns at the root, on every rank. If it raises there, every rank raises."""
        if len(self.ranks) == 1:
            return make()
        message: list[Any] = [None, None]
        try:
            if self.is_root:
                value = make()
                message[0] = pickle.dumps(value)
        except Exception as error:
            message[1] = f"{type(error).__name__}: {error}"
            raise
        finally:
            dist.broadcast_object_list(message, self.root, self.group)
        if message[1] is not None:
            raise RuntimeError(f"torch_ext.distributed: the root (rank {self.root}) failed with {message[1]}")
        return value if self.is_root else pickle.loads(message[0])

    def raise_if_any_failed(self, error: Exception | None, what: str = "failed on its share of the batch") -> None:
        failed = torch.tensor([-1 if error is None else self.rank])
        dist.all_reduce(failed, dist.ReduceOp.MAX, self.group)
        if failed < 0:
            return
        cause = [f"{type(error).__name__}: {error}"]
        dist.broadcast_object_list(cause, int(failed), self.group)
        raise error or RuntimeError(f"torch_ext.distributed: rank {int(failed)} {what}: {cause[0]}")

    def pieces(self, rank: int, batch: int) -> list[slice]:
        """The root's share is never the smaller, as it needs no transfer."""
        index, size = self.ranks.index(rank), len(self.ranks)
        begin, end = (-(-batch * i // size) for i in (index, index + 1))
        count = min(_PIECES, end - begin)
        return [
            slice(begin + (end - begin) * i // count, begin + (end - begin) * (i + 1) // count) for i in range(count)
        ]


class _Form:
    """How a tensor's samples lie in memory, so that they travel without being rearranged."""

    def __init__(self, tensor: Tensor) -> None:
        is_last = tensor.dim() == 4 and not tensor.is_contiguous() and tensor.stride(1) == 1
        self.order = [0, 2, 3, 1] if is_last else list(range(tensor.dim()))
        self.sample, self.dtype = [tensor.size(dim) for dim in self.order[1:]], tensor.dtype

    def empty(self, samples: int) -> Tensor:
        return torch.empty(samples, *self.sample, dtype=self.dtype)

    def packed(self, tensor: Tensor) -> Tensor:
        return tensor.detach().permute(self.order).contiguous()

    def unpacked(self, tensor: Tensor) -> Tensor:
        return tensor.permute([self.order.index(dim) for dim in range(len(self.order))])


def _output_tensors(result: Any, samples: int) -> list[Tensor]:
    tensors = pytree.tree_leaves(result)
    if not all(isinstance(tensor, Tensor) and tensor.shape[:1] == (samples,) for tensor in tensors):
        raise ValueError("torch_ext.distributed: every output must be a tensor whose first dimension is the batch")
    return tensors


def _lead(team: _Team, function: Callable[..., Any], inputs: tuple[Tensor, ...], forms: list[_Form]) -> Any:
    batch = len(inputs[0])
    others = [(rank, piece) for rank in team.ranks[1:] for piece in team.pieces(rank, batch)]
    others.sort(key=lambda item: team.pieces(item[0], batch).index(item[1]))  # everyone's first piece first
    sent = [(rank, form.packed(x[piece])) for rank, piece in others for x, form in zip(inputs, forms, strict=True)]
    transfers = [dist.isend(tensor, rank, team.group) for rank, tensor in sent]
    own = team.pieces(team.root, batch)
    results: list[Any] = []

    def first_piece() -> list[_Form]:
        try:
            results.append(function(*(x[own[0]] for x in inputs)))
            return [_Form(tensor) for tensor in _output_tensors(results[0], own[0].stop)]
        finally:
            for transfer in transfers:
                transfer.wait()  # type: ignore[union-attr]

    output_forms = team.from_root(first_piece)
    outputs = [form.empty(batch) for form in output_forms]
    transfers = [dist.irecv(output[piece], rank, team.group) for rank, piece in others for output in outputs]
    error = None
    try:
        for piece in own:
            result = results[0] if piece is own[0] else function(*(x[piece] for x in inputs))
            for output, form, tensor in zip(
                outputs, output_forms, _output_tensors(result, piece.stop - piece.start), strict=True
            ):
                output[piece] = form.packed(tensor)
    except Exception as caught:
        error = caught
    for transfer in transfers:
        transfer.wait()  # type: ignore[union-attr]
    team.raise_if_any_failed(error)
    tensors = [form.unpacked(output) for output, form in zip(outputs, output_forms, strict=True)]
    return pytree.tree_unflatten(tensors, pytree.tree_structure(results[0]))


def _follow(team: _Team, function: Callable[..., Any], batch: int, forms: list[_Form]) -> None:
    counts = [piece.stop - piece.start for piece in team.pieces(team.rank, batch)]
    buffers = [[form.empty(count) for form in forms] for count in counts]
    arrivals = [[dist.irecv(buffer, team.root, team.group) for buffer in piece] for piece in buffers]
    output_forms = None if counts else team.from_root(list)
    error, sent = None, []
    for count, piece, transfers in zip(counts, buffers, arrivals, strict=True):
        for transfer in transfers:
            transfer.wait()  # type: ignore[union-attr]
        try:
            if error is None:
                results = _output_tensors(
                    function(*(form.unpacked(x) for x, form in zip(piece, forms, strict=True))), count
                )
        except Exception as caught:
            error = caught
        if output_forms is None:
            output_forms = team.from_root(list)
        # The root waits for these messages whatever happened; a message of another size would abort it.
        if error is None and [
            (list(r.permute(f.order).shape[1:]), r.dtype) for r, f in zip(results, output_forms, strict=False)
        ] != [(f.sample, f.dtype) for f in output_forms]:
            error = ValueError("torch_ext.distributed: the size of the outputs differs from one sample to another")
        for index, form in enumerate(output_forms):
            tensor = form.packed(results[index]) if error is None else form.empty(count)
            sent.append((tensor, dist.isend(tensor, team.root, team.group)))
    for _, transfer in sent:
        transfer.wait()  # type: ignore[union-attr]
    team.raise_if_any_failed(error)


def _split(team: _Team, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    def describe() -> tuple[int, list[_Form]]:
        if not inputs or not all(
            isinstance(x, Tensor) and x.dim() > 0 and x.is_cpu and len(x) == len(inputs[0]) for x in inputs
        ):
            raise ValueError("torch_ext.distributed: the root must pass CPU tensors that share their first dimension")
        return len(inputs[0]), [_Form(x) for x in inputs]

    batch, forms = team.from_root(describe)
    with torch.no_grad():
        if len(team.ranks) == 1 or batch <= 1:
            alone: list[Any] = [None]
            team.from_root(lambda: alone.append(function(*inputs)))
            return alone[-1]
        return _lead(team, function, inputs, forms) if team.is_root else _follow(team, function, batch, forms)


def conv2d(
    input: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    root: int = 0,
    group: Any = None,
) -> Tensor | None:
    """`functional.conv2d` with the batch split over the group. `root` is a global rank, and its arguments count."""
    team = _Team(root, group)

    def layer() -> tuple[Any, ...]:
        if not isinstance(input, Tensor) or not isinstance(weight, Tensor) or input.dim() != 4:
            raise ValueError("torch_ext.distributed.conv2d: the root must pass a 4-D input and a weight")
        # Cloned, since a view would be pickled with all of its base.
        return (
            weight.detach().clone(),
            None if bias is None else bias.detach().clone(),
            stride,
            padding,
            dilation,
            groups,
        )

    arguments = team.job_from_root(layer)
    return _split(team, lambda x: functional.conv2d(x, *arguments), (input,))


class SplitModel:
    """A model whose batch is split over the group. The root's model is sent to the other ranks once, here.

    Its inputs and outputs must be tensors with the batch first, and its samples must not affect each other.
    """

    def __init__(self, model: torch.nn.Module | None, *, root: int = 0, group: Any = None) -> None:
        self._team = _Team(root, group)

        def checked() -> torch.nn.Module:
            if not isinstance(model, torch.nn.Module) or model.training:
                raise ValueError("torch_ext.distributed.SplitModel: the root must pass a module in eval mode")
            return model

        self._model = self._team.job_from_root(checked)

    def __call__(self, *inputs: Tensor | None) -> Any:
        return _split(self._team, self._model, inputs)
