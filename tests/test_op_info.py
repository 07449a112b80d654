"""PyTorch's own samples of each operator, as a model of one node between two convolutions."""

import itertools

import pytest
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torch_ext import optimize

QUICK = ["clamp", "nn.functional.hardtanh", "div", "mean", "cat", "nn.functional.linear", "pow", "view_as"]
SAMPLES = 3  # of each operator, spread over its list


class Between(nn.Module):
    """The first convolution is exact, so that operators which jump, or solve, get the sample's very values."""

    def __init__(self, function, sample):
        super().__init__()
        self.function, self.arguments, self.shape = function, (sample.args, sample.kwargs), sample.input.shape
        self.channels = self.shape[1] if len(self.shape) == 4 else 1
        self.before, self.after = nn.Conv2d(self.channels, self.channels, 1, bias=False), nn.Conv2d(1, 2, 1)
        nn.init.dirac_(self.before.weight)
        self.eval()

    def image(self, tensor):
        return tensor.contiguous() if tensor.dim() == 4 else tensor.reshape(1, 1, 1, -1)

    def forward(self, x):
        y = self.before(x)
        result = self.function(
            y if len(self.shape) == 4 else y.view(self.shape), *self.arguments[0], **self.arguments[1]
        )
        tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor) and leaf.numel()]
        return [self.after(torch.real(tensor.to_dense()).float().reshape(1, 1, 1, -1)) for tensor in tensors], y


def is_usable(sample):
    return isinstance(sample.input, Tensor) and sample.input.layout == torch.strided and sample.input.numel() > 0


def seeded(model, x):
    torch.manual_seed(0)
    return model(x)


@torch.no_grad()
def check(info):
    """Returns how many models it compared."""
    samples = list(filter(is_usable, itertools.islice(info.sample_inputs("cpu", torch.float32), 200)))
    chosen = samples[:: -max(1, len(samples) // SAMPLES)][:SAMPLES]
    pairs = [(info.op, sample) for sample in chosen] + [(info.inplace_variant, sample) for sample in chosen[:1]]
    compared = 0
    for function, sample in pairs:
        model = Between(function, sample)
        x = model.image(sample.input)
        try:
            expected = seeded(model, x)
            torch.testing.assert_close(seeded(model, x), expected, equal_nan=True)
        except (RuntimeError, TypeError, ValueError, AssertionError):  # PyTorch refuses it, or has no one answer
            continue
        actual = seeded(optimize(model, (x,)), x)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
        compared += 1
    return compared


def operators():
    from torch.testing._internal.common_methods_invocations import op_db  # it takes seconds

    # What `empty` and its kin return is whatever the memory held.
    return [info for info in op_db if info.supports_dtype(torch.float32, "cpu") and "empty" not in info.name]


@pytest.mark.parametrize("part", [None, *(pytest.param(part, marks=pytest.mark.slow) for part in range(8))])
@pytest.mark.filterwarnings("ignore")
def test_no_sample_gives_a_wrong_result_or_crashes(part):
    infos = [info for info in operators() if info.name in QUICK] if part is None else operators()[part::8]
    compared, failures = 0, []
    for info in infos:
        try:
            compared += check(info)
        except Exception as error:
            failures.append(f"{info.name}.{info.variant_test_name}: {type(error).__name__}: {str(error)[:200]}")
    print(f"{compared} models of {len(infos)} operators")
    assert not failures, "\n".join(failures)
    assert compared > len(infos)
