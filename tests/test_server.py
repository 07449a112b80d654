"""What a long-running process needs: threads, forks, fresh weights and flat memory."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_near, assert_same, ops, reference_conv, run_python

import torch_ext
from torch_ext._library import native


def layer():
    return torch_ext.nn.Conv2d(24, 40, 3, padding=1)


def assert_fresh(module, x):
    assert_near(module(x).detach(), reference_conv(x, module.weight.detach(), module.bias.detach(), 1, [1]))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_runs_on_as_many_threads_as_pytorch_is_given(threads):
    torch.set_num_threads(threads)
    assert native.threads_that_run() == threads


def test_starts_no_pool_of_its_own():
    run_python("""
import os, torch, torch_ext
x, w = torch.randn(4, 64, 56, 56), torch.randn(64, 64, 3, 3)
x.exp().sum()
before = len(os.listdir("/proc/self/task"))
torch.ops.torch_ext.conv2d(x, w)
assert len(os.listdir("/proc/self/task")) == before
""")


def test_threads_share_a_module_while_others_come_and_go():
    shared, inputs = layer(), [torch.randn(1, 24, size, size) for size in (5, 12, 30)]
    expected = [shared(x) for x in inputs]

    def call(index):
        if index % 4 == 0:
            assert_fresh(layer(), inputs[0])
        if index % 50 == 0:
            torch_ext.clear_cache()
        assert_same(shared(inputs[index % 3]), expected[index % 3])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(600)))


def test_the_gil_is_released_while_a_kernel_runs():
    x, w, order = torch.randn(8, 128, 64, 64), torch.randn(128, 128, 3, 3), []

    def convolve():
        ops.conv2d(x, w)
        order.append("kernel done")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so the worker keeps the GIL unless the operator gives it up
    try:
        worker = threading.Thread(target=convolve)
        worker.start()
        order.append("main thread ran")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert order == ["main thread ran", "kernel done"]


class Convolved(torch.utils.data.Dataset):
    def __init__(self):
        self.module, self.images = layer().requires_grad_(False), torch.randn(4, 24, 40, 40)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.module(self.images[index])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers(start):
    data = Convolved()
    expected = torch.stack([data[index] for index in range(4)])
    loader = torch.utils.data.DataLoader(data, num_workers=2, multiprocessing_context=start, timeout=120)
    assert_same(torch.cat(list(loader)), expected)


def step_on_one_element(module, **options):
    module.weight.grad = torch.zeros_like(module.weight)
    module.weight.grad[3, 5, 1, 1] = 1
    torch.optim.SGD([module.weight], lr=1, **options).step()


CHANGES = {
    "in place": lambda module: module.weight.detach()[3, 5].add_(1),
    "load_state_dict": lambda module: module.load_state_dict(layer().state_dict()),
    "assign": lambda module: module.load_state_dict(layer().state_dict(), assign=True),
    "to": lambda module: module.half().float().to(memory_format=torch.channels_last),
    "optimizer": step_on_one_element,
    "fused optimizer": lambda module: step_on_one_element(module, fused=True),
    "whole write through data": lambda module: module.weight.data.mul_(2),
    "whole write through NumPy": lambda module: module.weight.detach().numpy().fill(0.5),
    "partial write through data": lambda module: module.weight.data[3, 5].fill_(1),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("inference_mode", [False, True])
def test_changed_weights_are_never_served_stale(change, inference_mode):
    with torch.inference_mode(inference_mode):
        module = layer()
    x = torch.randn(1, 24, 12, 12)
    assert_fresh(module, x)
    CHANGES[change](module)
    assert_fresh(module, x)


def test_plain_operators_keep_nothing_and_packings_die_with_their_weight():
    gc.collect()
    torch_ext.clear_cache()
    module, x = layer(), torch.randn(1, 24, 12, 12)
    ops.conv2d(x, module.weight)
    assert native.packed_bytes() == 0
    module(x)
    assert native.packed_bytes() >= module.weight.nbytes
    del module
    assert native.packed_bytes() == 0

    ops.packed_conv2d(x, torch.randn(400, 24, 3, 3))  # as in TorchScript, where no module says goodbye
    ops.packed_conv2d(x, torch.randn(1, 24, 2, 2))
    assert native.packed_bytes() < 10_000


def test_recycled_buffers_are_capped():
    results = [ops.max_pool2d(torch.zeros(1, 1, 1, 1).expand(1, 1, 1024, 2048), 1) for _ in range(12)]
    del results
    assert 0 < native.recycled_bytes() <= 64 << 20
    torch_ext.clear_cache()
    assert native.recycled_bytes() == 0


def test_memory_stays_flat_over_changing_shapes_and_layers():
    result = run_python("""
import random, resource, torch, torch_ext
rng = random.Random(0)
torch.set_grad_enabled(False)
def call(index, layers=[None] * 8):
    if index % 20 == 0 or layers[index % 8] is None:
        sizes = rng.randint(1, 96), rng.randint(1, 96), rng.choice([1, 3, 5])
        layers[index % 8] = torch_ext.nn.Conv2d(*sizes, padding=2)
    layer = layers[index % 8]
    layer(torch.ones(1, layer.in_channels, rng.randint(1, 64), rng.randint(1, 64)))
call(0)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for index in range(10_000):
    call(index)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
""")
    assert int(result.stdout) < 100


def test_a_failed_allocation_raises_and_the_next_call_works():
    run_python("""
import resource, pytest, torch, torch_ext
from support import assert_near, ops, reference_conv
torch.set_num_threads(2)
x, w = torch.randn(2, 32, 40, 40), torch.randn(32, 32, 3, 3)
ops.conv2d(x, w)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30), resource.RLIM_INFINITY))
with pytest.raises(torch.OutOfMemoryError, match="conv2d: not enough memory"):
    ops.conv2d(x, w, None, 1, 20_000)
# The result is tiny, but each thread's staged panel of b is not.
one = torch.ones(1, 1, 1)
with pytest.raises((MemoryError, RuntimeError), match="cannot allocate"):
    ops.bmm(one.expand(2, 20, 1 << 26), one.expand(2, 1 << 26, 40))
assert_near(ops.conv2d(x, w), reference_conv(x, w))
""")


def test_huge_windows_over_a_small_result_cost_nothing():
    x, w, far = torch.randn(1, 20, 5, 5), torch.randn(20, 20, 3, 3), 2**31 - 1
    assert_near(ops.conv2d(x, w, None, 1, far, far), reference_conv(x, w[:, :, 1:2, 1:2]))
    assert_near(ops.conv2d(x, w, None, far), reference_conv(x[:, :, :3, :3], w))
    assert_same(ops.max_pool2d(x, far, far, far // 2), x.amax((2, 3), keepdim=True))
