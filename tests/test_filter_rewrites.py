"""Parallel branches become one convolution, and a channel multiplier several."""

import copy
import random

import pytest
import torch
from networks import Lambda, assert_same_behaviour, stages_run
from support import assert_same
from torch import nn

from torch_ext import optimize

C = 16
X = torch.randn(1, 3, 12, 12)


def conv(taps, stride=1, groups=1, dilation=1, padding=None, outputs=C):
    taps = (taps, taps) if isinstance(taps, int) else taps
    padding = [each // 2 * dilation for each in taps] if padding is None else padding
    return nn.Sequential(nn.Conv2d(C, outputs, taps, stride, padding, dilation, groups), nn.BatchNorm2d(outputs))


def block(function, *branches):
    """`function` takes the block's input and the result of each branch."""

    def forward(m, x):
        x = m.stem(x).relu()
        return function(x, *(branch(x) for branch in m.branches))

    return Lambda(forward, stem=nn.Conv2d(3, C, 1), branches=nn.ModuleList(branches))


def total(_, *results):
    return sum(results).relu()


def convolutions(fast):
    return fast.report.count("fused_conv2d") - 1


def check(model):
    fast = optimize(model, (X,))
    for x in (X, torch.randn(2, 3, 7, 9), X.index_fill(3, torch.tensor(5), torch.nan)):
        assert_same_behaviour(fast, model, x)
    return fast


MERGED = {
    "RepVGG": lambda: block(total, conv(3), conv(1), nn.BatchNorm2d(C)),
    "strided": lambda: block(total, conv(1, 2), conv(3, 2), conv(3, 2)),
    "grouped": lambda: block(total, nn.BatchNorm2d(C), conv(1, groups=4), conv(3, groups=4)),
    "asymmetric": lambda: block(total, conv(3), conv((1, 3)), conv((3, 1))),
    "dilated": lambda: block(total, conv(3, groups=C, dilation=2), conv(5, groups=C)),
    "a batch norm after the sum": lambda: block(
        lambda x, a, b: nn.functional.batch_norm(a + b + x, torch.arange(C) / 9, torch.arange(C) + 1.0),
        *(conv(3, groups=C), conv(1, groups=C)),
    ),
    "a scaled difference": lambda: block(
        lambda x, a, b: x + (a - b) * torch.linspace(-1, 1, C)[:, None, None], conv(3, groups=C), nn.BatchNorm2d(C)
    ),
}
APART = {
    "an activation in a branch": lambda: block(lambda _, a, b: a.relu() + b, conv(3), conv(1)),
    "a branch that is returned": lambda: block(lambda _, a, b: (a + b, a), conv(3), conv(1)),
    "crossed filters": lambda: block(total, conv((1, 3)), conv((3, 1))),
    "other groups": lambda: block(total, conv(3, groups=C), conv(1)),
    "other taps": lambda: block(total, conv(3, dilation=2), conv(3)),
    "other inputs": lambda: block(total, conv(3), nn.Sequential(nn.Tanh(), conv(1))),
    "a reflected border": lambda: block(total, nn.Conv2d(C, C, 3, padding=1, padding_mode="reflect"), conv(3)),
}


@pytest.mark.parametrize("name", MERGED)
def test_linear_branches_become_one_convolution(name):
    fast = check(MERGED[name]())
    assert convolutions(fast) == 1 and "elementwise" not in fast.report
    restored = optimize(MERGED[name](), (X,))
    restored.load_state_dict(fast.state_dict())
    assert_same(restored(X), fast(X))


@pytest.mark.parametrize("name", APART)
def test_other_branches_stay_apart(name):
    assert convolutions(check(APART[name]())) == 2


def test_branches_whose_sizes_agree_only_by_chance_stay_apart():
    padded = nn.Sequential(nn.ZeroPad2d((1, 0, 1, 0)), conv(3, 2, padding=0))
    model = block(total, padded, conv(1, 2))
    fast = optimize(model, (X,))
    assert_same_behaviour(fast, model, X)
    assert convolutions(fast) == 2


@pytest.mark.parametrize("seed", range(6))
def test_random_branches(seed):
    rng = random.Random(seed)
    stride, groups = rng.choice([1, 1, 2]), rng.choice([1, 2, C])
    windows = [([rng.choice([1, 3, 5]) for _ in range(2)], rng.choice([1, 1, 2])) for _ in range(3)]
    branches = [conv(taps, stride, groups, dilation) for taps, dilation in windows]
    branches += [nn.BatchNorm2d(C), nn.Identity()] * (stride == 1)
    check(block(total, *rng.sample(branches, len(branches))))


def test_merged_branches_follow_their_weights_in_place(no_grad, fresh_dynamo):
    plain = MERGED["RepVGG"]()
    model = optimize(copy.deepcopy(plain), inplace=True)
    model(X)
    for name in ("branches.1.0.weight", "branches.2.weight"):
        for each in (model, plain):
            each.get_parameter(name).mul_(-2)
        assert_same_behaviour(model, plain, X)


@pytest.mark.parametrize("last", [nn.GELU(), nn.PReLU(), None], ids=["gelu", "one slope", "slopes"])
@pytest.mark.parametrize("multiplier", [2, 4])
def test_a_channel_multiplier_runs_as_depthwise_convolutions(multiplier, last):
    slopes = nn.PReLU(multiplier * C)
    nn.init.uniform_(slopes.weight)
    model = block(lambda _, y: y, nn.Sequential(conv(5, 2, C, outputs=multiplier * C), last or slopes))
    algorithms = [algorithm for name, algorithm in stages_run(check(model), X) if name != "stem"]
    assert algorithms.count("interleave") == multiplier - 1 and "planar" not in algorithms
