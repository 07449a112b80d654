"""Splits ResNet-18's batch over the ranks, and times that against one rank alone.

torchrun --nproc-per-node 2 examples/split_batch.py
mpirun -n 2 python examples/split_batch.py
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torchvision

import torch_ext

BATCH, ROUNDS = 32, 9


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    torch_ext.distributed.init()
    torch.set_num_threads(1)
    ranks, is_root = (dist.get_world_size(), dist.get_rank() == 0) if dist.is_initialized() else (1, True)
    images = torch.randn(BATCH, 3, 224, 224) if is_root else None
    fast = torch_ext.optimize(torchvision.models.resnet18().eval(), (images[:1],)) if is_root else None
    split = torch_ext.distributed.SplitModel(fast)

    logits = split(images)
    if is_root:
        torch.testing.assert_close(logits, fast(images), rtol=1e-3, atol=1e-3)
    rounds = [(seconds(lambda: is_root and fast(images)), seconds(lambda: split(images))) for _ in range(ROUNDS)]
    if is_root:
        alone, together = (statistics.median(times) for times in zip(*rounds, strict=True))
        sample_bytes = images[0].nbytes + logits[0].nbytes
        print(f"1 rank {alone * 1e3:.0f} ms, {ranks} ranks {together * 1e3:.0f} ms: {alone / together:.2f}x")
        print(f"each sample: {sample_bytes / 1e3:.0f} kB on the wire, {alone / BATCH * 1e3:.1f} ms of compute")
        print(f"one more rank stays busy on a link of {sample_bytes * 8 / (alone / BATCH) / 1e9:.2f} Gbit/s")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
