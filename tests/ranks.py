"""What each rank runs in test_distributed.py."""

import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from networks import Tiny, ready
from support import assert_near, channels_last, reference_conv

import torch_ext
from torch_ext import distributed


class FailsOnLargeValues(torch.nn.Module):
    def forward(self, x):
        if x.max() > 50:
            raise ValueError("too large")
        return {"double": x * 2, "sum": x.flatten(1).sum(1)}


def refuse_on_the_last_rank():
    if dist.get_rank() == dist.get_world_size() - 1:
        raise ImportError("no module named 'only_at_the_root'")
    return torch.nn.Identity().eval()


class Unloadable(torch.nn.Module):
    def __reduce__(self):
        return refuse_on_the_last_rank, ()


def convolutions(rank, root, group=None):
    w, bias = torch.randn(6, 2, 3, 3), torch.randn(6)
    for batch in (0, 1, 2, 7, 25):
        for x in (torch.randn(batch, 4, 9, 10), channels_last(torch.randn(batch, 4, 9, 10))):
            if rank == root:
                y = distributed.conv2d(x, w, bias, (2, 1), 1, groups=2, root=root, group=group)
                assert_near(y, reference_conv(x, w, bias, (2, 1), [1], 1, 2))
                assert y.stride() == torch_ext.functional.conv2d(x, w, bias, (2, 1), 1, groups=2).stride() or batch == 0
            else:
                assert distributed.conv2d(None, None, stride=99, root=root, group=group) is None


def errors_reach_every_rank(rank, size):
    x, w = torch.randn(5, 4, 9, 9), torch.randn(6, 4, 3, 3)
    for arguments, message in [
        ((x, w[:, :3]), "channels"),
        ((x, w, None, 0), "stride"),
        ((None, w), "4-D input"),
        ((x[:1], w.double()), "dtype"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            distributed.conv2d(*(arguments if rank == 0 else (None, None)))
    if size > 1:
        with pytest.raises((RuntimeError, ImportError), match="only_at_the_root"):
            distributed.SplitModel(Unloadable().eval() if rank == 0 else None)
    split = distributed.SplitModel(FailsOnLargeValues().eval() if rank == 0 else None)
    spoilt = x.clone()
    spoilt[-1] = 99
    with pytest.raises((RuntimeError, ValueError), match="too large"):
        split(spoilt if rank == 0 else None)
    result = split(x if rank == 0 else None)
    assert torch.equal(result["double"], x * 2) if rank == 0 else result is None


def whole_model(rank):
    x = torch.randn(7, 3, 20, 20)
    fast = torch_ext.optimize(ready(Tiny()), (x,)) if rank == 0 else None
    split = distributed.SplitModel(fast)
    for _ in range(2):
        y = split(x if rank == 0 else None)
        if rank == 0:
            assert_near(y, fast(x))
        assert (y is None) == (rank != 0)


def main(scenario):
    distributed.init(datetime.timedelta(seconds=60))
    rank, size = dist.get_rank(), dist.get_world_size()
    if scenario == "death":
        dist.barrier()
        if rank == 1:
            os._exit(0)
        with pytest.raises(RuntimeError):
            distributed.conv2d(torch.randn(4, 1, 4, 4), torch.randn(1, 1, 1, 1))
        print(f"rank {rank} passed", flush=True)
        os._exit(0)
    for root in {0, size - 1}:
        convolutions(rank, root)
    errors_reach_every_rank(rank, size)
    whole_model(rank)
    if size == 3:
        group = dist.new_group([1, 2])
        if rank > 0:
            convolutions(rank, 2, group)
        else:
            with pytest.raises(ValueError, match="rank 0 is not in the group"):
                distributed.conv2d(None, None, root=2, group=group)
    dist.barrier()
    print(f"rank {rank} passed", flush=True)
    dist.destroy_process_group()
    os._exit(0)  # PyTorch can keep a group alive, whose threads then abort if they need Python while it shuts down


if __name__ == "__main__":
    main(sys.argv[1])
