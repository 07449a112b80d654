"""Applies random actions to a model that is optimized in place and to a plain twin, and compares them after each.

`python tests/in_place_fuzz.py [sequences] [first seed]`. A capture takes far longer than an action, so one pair of
models lives through a run of sequences, which starts at a multiple of SEQUENCES_PER_MODEL.
"""

import copy
import pickle
import random
import sys
import time
import traceback
import warnings
from collections import Counter

import torch
import torch.nn.functional as F
from networks import ready
from support import IS_OLD_TORCH, assert_near
from torch import nn
from torch.nn.utils import parametrize

import torch_ext
from torch_ext._library import native

SEQUENCES_PER_MODEL = 10
WIDTH = 16


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH), nn.ReLU())
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return (self.head(self.body(x.mT).mT + x),)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        hidden = x + F.scaled_dot_product_attention(*self.body(x).chunk(3, -1))
        return self.head(hidden), hidden


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("level", torch.zeros(WIDTH))

    def forward(self, x):
        y = self.body(x) + self.level
        self.level = y.detach().mean((0, 1)).tanh()
        return (self.head(y.relu()),)


class Branching(Convolutional):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else (self.head(x) + torch.rand(WIDTH),)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def add_one(module, args, result):
    return result + 1


class Subject:
    """One of the twins, with what a user would keep beside it. Actions get the same random numbers for both."""

    def __init__(self, model, is_optimized):
        self.model, self.is_optimized = model, is_optimized
        self.views, self.hooks, self.shape, self.mode = [], [], (2, 5), torch.no_grad
        self.optimize()

    def optimize(self, rng=None):
        if self.is_optimized:
            torch_ext.optimize(self.model, inplace=True)

    def restore(self, rng):
        if self.is_optimized:
            torch_ext.restore(self.model)
        result = self.call()
        self.optimize()
        return result

    def call(self):
        with self.mode():
            return self.model(torch.randn(*self.shape, WIDTH))

    def new_shape(self, rng):
        self.shape = rng.choice([1, 2, 2, 3]), rng.randint(2, 9)

    def new_grad_mode(self, rng):
        self.mode = rng.choice([torch.no_grad, torch.no_grad, torch.enable_grad])

    def weight(self, rng):
        tensors = [*self.model.parameters(), *self.model.buffers()]
        return rng.choice([each for each in tensors if each.is_floating_point()])

    def write_in_place(self, rng):
        with torch.no_grad():
            self.weight(rng)[rng.randrange(WIDTH)].mul_(0.5)

    def write_through_data(self, rng):
        self.weight(rng).data[rng.randrange(WIDTH)] = rng.random() / 4

    def write_through_numpy(self, rng):
        self.weight(rng).detach().numpy()[rng.randrange(WIDTH)] = rng.random() / 4

    def keep_a_view(self, rng):
        view = rng.choice([torch.Tensor.numpy, torch.from_dlpack, torch.Tensor.detach])
        self.views = [*self.views[-2:], view(self.weight(rng).detach())]

    def write_through_a_kept_view(self, rng):
        for view in self.views:
            view[rng.randrange(WIDTH)] = rng.random() / 4

    def replace_data(self, rng):
        weight = self.weight(rng)
        weight.data = rng.choice([torch.clone, lambda x: torch.from_numpy(x.numpy())])(weight.detach().flip(0))

    def swap(self, rng):
        weight = rng.choice(list(self.model.parameters()))
        torch.utils.swap_tensors(weight, nn.Parameter(weight.detach().flip(0), weight.requires_grad))

    def write_through_a_vector(self, rng):
        vector = nn.utils.parameters_to_vector(self.model.parameters()).detach()
        vector[rng.randrange(len(vector))] = 0.5
        nn.utils.vector_to_parameters(vector, self.model.parameters())

    def load_state_dict(self, rng):
        state = {name: each.flip(0) if each.dim() else each.clone() for name, each in self.model.state_dict().items()}
        self.model.load_state_dict(state, assign=rng.random() < 0.5)

    def share_memory(self, rng):
        self.views = []  # they would point to memory that is freed
        self.model.share_memory()

    def step_an_optimizer(self, rng):
        weight = rng.choice(list(self.model.parameters()))
        weight.grad = torch.randn_like(weight)
        torch.optim.SGD([weight], 0.01, fused=rng.random() < 0.5).step()
        weight.grad = None

    def toggle_a_parametrization(self, rng):
        if parametrize.is_parametrized(self.model.head):
            parametrize.remove_parametrizations(self.model.head, "weight", leave_parametrized=False)
        else:
            parametrize.register_parametrization(self.model.head, "weight", Doubled().train(self.model.training))

    def replace_a_layer(self, rng):
        self.model.head = nn.Linear(WIDTH, WIDTH).train(self.model.training)

    def toggle_a_hook(self, rng):
        if self.hooks:
            self.hooks.pop().remove()
        else:
            self.hooks.append(rng.choice([self.model.body, self.model.head]).register_forward_hook(add_one))

    def train_for_a_call(self, rng):
        self.model.train()
        result = self.call()
        self.model.eval()
        return result

    def toggle_requires_grad(self, rng):
        weight = rng.choice(list(self.model.parameters()))
        weight.requires_grad_(not weight.requires_grad)

    def take_gradients(self, rng):
        outputs = self.model(x := torch.randn(*self.shape, WIDTH, requires_grad=True))
        sources = [x, outputs[-1], *(each for each in self.model.parameters() if each.requires_grad)]
        found = torch.autograd.grad(sum(each.square().sum() for each in outputs), sources, allow_unused=True)
        return [torch.cat([each.flatten() for each in found if each is not None])]

    def duplicate(self, rng):
        ways = [copy.deepcopy, copy.copy, lambda model: pickle.loads(pickle.dumps(model))]
        while self.hooks:
            self.hooks.pop().remove()
        self.model, self.views = (
            rng.choice(ways[: 2 if parametrize.is_parametrized(self.model.head) else 3])(self.model),
            [],
        )

    def clear_cache(self, rng):
        torch_ext.clear_cache()

    def let_barriers_settle(self, rng):
        if self.is_optimized:
            time.sleep(0.26)
            torch_ext._runtime.weights._next_search = 0


# By how often each is taken. Those that cause a capture are rare.
ACTIONS = {
    **dict.fromkeys([Subject.write_in_place, Subject.write_through_data, Subject.write_through_numpy], 10),
    **dict.fromkeys([Subject.write_through_a_kept_view, Subject.new_shape], 10),
    **dict.fromkeys([Subject.keep_a_view, Subject.replace_data, Subject.swap, Subject.write_through_a_vector], 5),
    **dict.fromkeys([Subject.load_state_dict, Subject.step_an_optimizer, Subject.train_for_a_call], 5),
    **dict.fromkeys([Subject.take_gradients, Subject.clear_cache, Subject.toggle_a_hook, Subject.optimize], 2),
    **dict.fromkeys([Subject.new_grad_mode, Subject.toggle_requires_grad, Subject.let_barriers_settle], 1),
    **dict.fromkeys([Subject.share_memory, Subject.toggle_a_parametrization, Subject.replace_a_layer], 1),
    **dict.fromkeys([Subject.duplicate, Subject.restore], 1),
}
if IS_OLD_TORCH:  # its Dynamo keeps weak references to the parameters
    del ACTIONS[Subject.swap]


def new_twins(seed):
    torch.manual_seed(seed)
    model = ready(random.Random(seed).choice([Convolutional, Attending, Streaming, Branching])())
    return Subject(copy.deepcopy(model), True), Subject(model, False)


def apply(twins, action, seed, counts):
    results, before = [], native.results_made()
    for subject in twins:
        torch.manual_seed(seed)
        results.append([*(action(subject, random.Random(seed)) or ()), *subject.call()])
    for actual, expected in zip(*results, strict=True):
        assert actual.requires_grad == expected.requires_grad
        assert_near(actual.detach(), expected.detach(), 1e-5)
    torch.testing.assert_close(*(subject.model.state_dict() for subject in twins), rtol=1e-4, atol=1e-5)
    counts["actions"] += 1
    counts["on our kernels"] += native.results_made() > before


def run_model(first, counts):
    twins, taken = new_twins(first), []
    for seed in range(first, first + SEQUENCES_PER_MODEL):
        rng = random.Random(seed)
        for action in rng.choices(list(ACTIONS), list(ACTIONS.values()), k=rng.randint(3, 8)):
            taken.append(action.__name__)
            try:
                apply(twins, action, rng.randrange(1 << 30), counts)
            except Exception as error:
                raise AssertionError(f"seed {first} failed on {type(twins[1].model).__name__} after {taken}") from error
        counts["sequences"] += 1


def main(count=5000, first=0):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    counts = Counter()
    for seed in range(first, first + count, SEQUENCES_PER_MODEL):
        try:
            run_model(seed, counts)
        except AssertionError as error:
            counts["failed"] += 1
            print(error, *traceback.format_exception(error.__cause__, limit=-3), sep="\n", flush=True)
        if (seed - first + SEQUENCES_PER_MODEL) % 250 == 0:
            print(dict(counts), flush=True)
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
