"""An optimized model does what its Python does."""

import collections
import contextlib
import copy
import enum
import functools
import io
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from networks import Lambda, assert_same_behaviour, on_our_kernels, operators_run
from support import IS_OLD_TORCH, assert_near, scripted
from torch import nn

from torch_ext import optimize, report

GENERATOR = random.Random()
X, IMAGE = torch.randn(4, 16), torch.randn(2, 3, 6, 6)
pytestmark = [pytest.mark.filterwarnings("ignore:torch_ext"), pytest.mark.usefixtures("fresh_dynamo", "no_grad")]


FORMS = {
    "in place": lambda model, *example: optimize(copy.deepcopy(model), inplace=True),
    "copy": lambda model, *example: optimize(model, example),
    "backend": lambda model, *example: torch.compile(copy.deepcopy(model), backend="torch_ext"),
}
each_form = pytest.mark.parametrize("form", FORMS)


class Block(nn.Linear):
    """The backend finds no frame to compile in PyTorch's own modules."""

    def __init__(self):
        super().__init__(16, 16)

    def forward(self, x):
        return self.finish(super().forward(x))

    def finish(self, y):
        return y


def around(function):
    return Lambda(function, a=Block())


class Scaled(Block):
    def __call__(self, x):
        return super().__call__(x / 255) + 1


@each_form
@pytest.mark.parametrize("make", [Scaled, lambda: nn.Sequential(Scaled(), Scaled())])
def test_an_overridden_call_runs_once(form, make):
    model = make().eval()
    assert_same_behaviour(FORMS[form](model, X), model, X * 255)


@pytest.mark.parametrize("form", ["in place", "backend"])
@pytest.mark.parametrize(("owner", "name"), [(Block, "forward"), (Block, "finish"), (nn.Linear, "forward")])
def test_a_method_that_is_patched_on_the_class_is_followed(form, owner, name, monkeypatch):
    model = nn.Sequential(Block(), Block()).eval()
    fast = FORMS[form](model)
    before = fast(X)
    monkeypatch.setattr(owner, name, lambda self, x: x + F.linear(x, self.weight))
    assert_same_behaviour(fast, model, X)
    monkeypatch.undo()
    assert torch.equal(fast(X), before)


@pytest.mark.parametrize("form", ["in place", "backend"])
@pytest.mark.parametrize("name", ["__call__", "gain"])
def test_a_new_call_and_a_new_class_method_are_followed(form, name):
    class Gained(Block):
        @classmethod
        def gain(cls):
            return 2.0

        def finish(self, y):
            return y * self.gain()

    model = around(lambda self, x: self.a(x).relu())
    model.a = Gained().eval()
    fast = FORMS[form](model)
    fast(X)
    patches = {"__call__": lambda self, x: -nn.Module.__call__(self, x), "gain": classmethod(lambda cls: 3.0)}
    setattr(Gained, name, patches[name])
    assert_same_behaviour(fast, model, X)


SETTINGS = {"gain": 2.0}


@each_form
@pytest.mark.parametrize(
    "function",
    [
        lambda size: torch.randn(size),
        lambda size: torch.full((size,), random.random()),
        lambda size: torch.ones(size) * SETTINGS["gain"],
    ],
)
def test_a_cached_function_runs_once(form, function, monkeypatch):
    cached = functools.lru_cache(function)
    model = around(lambda self, x: self.a(x) * cached(16))
    model(X)
    monkeypatch.setitem(SETTINGS, "gain", 3.0)
    fast = FORMS[form](model, X)
    for _ in range(2):
        assert_same_behaviour(fast, model, X)


@functools.cache
def is_enabled():
    return True


@functools.lru_cache
def ramp(size):
    return torch.arange(size) / size * is_enabled()


def test_a_pure_cached_function_stays_in_the_graph():
    model = around(lambda self, x: self.a(x) * ramp(16))
    assert_same_behaviour(fast := FORMS["in place"](model), model, X)
    assert "stays in Python" not in report(fast)


def falls_back(self, x):
    y = self.a(x)
    try:
        return torch.linalg.cholesky((y @ y.T + 9 * torch.eye(4)) * x[0, 0])
    except RuntimeError:
        return y @ y.T


def only_tries(self, x):
    try:
        torch.linalg.cholesky(x[:1, :1])
    except torch.linalg.LinAlgError:
        return -self.a(x)
    return self.a(x)


def suppresses(self, x):
    y = self.a(x)
    with contextlib.suppress(IndexError):
        y = y + F.embedding(x[:, 0].long(), self.a.weight)
    return y


def draws_and_falls_back(self, x):
    y = self.a(x) + torch.rand(1)
    try:
        return y.index_select(0, x[:1, 0].long())
    except Exception:
        return y


@each_form
@pytest.mark.parametrize("function", [falls_back, only_tries, suppresses, draws_and_falls_back])
def test_an_error_reaches_its_handler(form, function):
    model, good, bad = around(function), X.clone(), X.clone()
    good[:, 0], bad[:, 0] = 1, -99
    fast = FORMS[form](model, good)
    with on_our_kernels():
        fast(good)
    for x in (good, bad, good):
        torch.manual_seed(0)
        actual = fast(x)
        torch.manual_seed(0)
        assert_near(actual, model(x), 1e-5)


class CopiedByHand(Block):
    def __copy__(self):
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def finish(self, y):
        return y * 2 if self.batch_first else y

    batch_first = False


@pytest.mark.parametrize("make", [lambda: nn.LSTM(16, 8), CopiedByHand])
def test_a_shallow_copy_uses_its_own_attributes(make):
    model, x = make().eval(), torch.randn(3, 4, 16)
    fast = FORMS["in place"](model)
    fast(x)
    others = copy.copy(fast), copy.copy(model)
    for other in others:
        other.batch_first = True
    assert_same_behaviour(*others, x)
    assert_same_behaviour(fast, model, x)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("example", [(), (IMAGE,)])
@pytest.mark.filterwarnings("error:torch_ext")
def test_lazy_modules_draw_the_parameters_that_they_would(inplace, example):
    results = []
    for change in (lambda model: model, lambda model: optimize(model, example or (IMAGE,)[inplace:], inplace=inplace)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(5)).eval()
        results.append(change(model))
        results[-1](IMAGE)
    assert_same_behaviour(*results[::-1], IMAGE)


@torch.library.custom_op("torch_ext_tests::noisy", mutates_args=())
def noisy(weight: torch.Tensor) -> torch.Tensor:
    return weight + torch.randn_like(weight)


noisy.register_fake(torch.empty_like)


def seeds_itself(self, x):
    torch.manual_seed(0)
    return self.a(x) + torch.rand(4)


NOISES = {
    "randn_like": lambda self, x: (y := self.a(x)) + torch.randn_like(y),
    "rand_like of a view": lambda self, x: (y := self.a(x).relu().transpose(1, 3)) * torch.rand_like(y),
    "dropout": lambda self, x: F.dropout(self.a(x), 0.5, training=True),
    "bernoulli": lambda self, x: torch.bernoulli((y := self.a(x)).sigmoid()) + y,
    "normal": lambda self, x: torch.normal(self.a(x), 1.0),
    "in place": lambda self, x: (y := self.a(x)) + torch.empty_like(y).normal_(),
    "unused": lambda self, x: (torch.rand(3), self.a(x) + torch.rand(4))[1],
    "on a weight": lambda self, x: self.a(x) * torch.rand_like(self.a.bias)[:4],
    "NumPy": lambda self, x: self.a(x) + torch.from_numpy(np.random.rand(4)).float(),
    "faint NumPy": lambda self, x: self.a(x) + 1e-3 * float(np.random.rand()),
    "Python": lambda self, x: self.a(x) + random.random(),
    "a sample": lambda self, x: self.a(x) + random.sample(range(99), 2)[0],
    "a generator of its own": lambda self, x: self.a(x) + GENERATOR.random(),
    "a rare branch": lambda self, x: self.a(x) * (2 if random.random() < 0.14 else 1),
    "a custom operator": lambda self, x: self.a(x) * noisy(self.a.bias)[:4],
    "its own seed": seeds_itself,
}


class Convolution(nn.Conv2d):
    def forward(self, x):
        return super().forward(x)


@each_form
@pytest.mark.parametrize("noise", NOISES)
def test_random_numbers_are_those_of_an_eager_call(form, noise):
    model = Lambda(NOISES[noise], a=Convolution(3, 8, 3))
    fast, results = FORMS[form](model, IMAGE), []
    for runner in (fast, model):
        for seed in (torch.manual_seed, np.random.seed, random.seed, GENERATOR.seed):
            seed(1)
        with on_our_kernels(runner is fast):
            results.append(torch.stack([runner(IMAGE) for _ in range(3)]))
    assert_near(*results, 1e-5)


CALLS, LONGEST, HISTORY = 0, 4, {"longest": 4}


def counts_in_a_global(self, x):
    global CALLS
    CALLS += 1
    return self.a(x) * CALLS


def keeps_the_last_result(self, x):
    y = HISTORY["last"] = self.a(x) + HISTORY.get("last", x).mean()
    return y


def grows_a_global(self, x):
    global LONGEST
    if len(x) > LONGEST:
        LONGEST = len(x)
    return self.a(x) / LONGEST


def grows_a_mapping(self, x):
    HISTORY["longest"] = max(HISTORY["longest"], x.size(0))
    return self.a(x) / HISTORY["longest"]


def grows_an_attribute(self, x):
    if x.size(0) > self.longest:
        self.longest = x.size(0)
    return self.a(x) / self.longest


def grows_without_a_branch(self, x):
    self.longest = max(self.longest, x.size(0))
    return self.a(x) / self.longest


def grows_its_class(self, x):
    if x.size(0) > Stateful.longest:
        Stateful.longest = x.size(0)
    return self.a(x) / Stateful.longest


def sets_a_submodule(self, x):
    if x.sum() > 1e9 or len(x) > 8:
        self.a.batch_first = True
    return self.a(x)


class Stateful(Lambda):
    longest = 4


def counter():
    seen = []
    return lambda self, x: self.a(x) * (seen.append(0) or len(seen) > 30 or 2)


@pytest.mark.parametrize(
    "function",
    [
        *(counts_in_a_global, keeps_the_last_result, grows_a_global, grows_a_mapping, grows_an_attribute),
        *(grows_without_a_branch, grows_its_class, sets_a_submodule),
    ],
)
@pytest.mark.parametrize("in_parts", [False, True])
def test_a_copy_follows_state_wherever_it_is_kept(function, in_parts, monkeypatch):
    model = Stateful(function, a=CopiedByHand())
    if in_parts:
        model = Lambda(lambda self, x: self.inner(x) if x.std() > 0 else x, inner=model)
    fast, results = optimize(model, (X,)), []
    assert type(HISTORY["longest"]) is int
    for runner in (fast, model):
        with monkeypatch.context() as patch, on_our_kernels(runner is fast):
            for name, value in {"CALLS": 0, "LONGEST": 4}.items():
                patch.setitem(globals(), name, value)
            patch.setattr(Stateful, "longest", 4)
            HISTORY.update(longest=4, last=X)
            results.append(torch.cat([runner(x) for x in (X, X.repeat(8, 1), X, X)]))
            HISTORY.update(longest=4)
    assert_near(*results, 1e-5)


def test_a_copy_finds_state_in_a_closure():
    assert "it changes 'seen' in forward" in optimize(around(counter()), (X,)).report


@pytest.mark.parametrize("form", ["in place", "backend"])
def test_a_question_about_strides_gets_the_real_answer(form):
    layers = {"norm": nn.GroupNorm(1, 3), "a": Convolution(3, 4, 1)}
    model = Lambda(lambda self, x: self.a((y := self.norm(x)) + y.is_contiguous()), **layers)
    assert_same_behaviour(FORMS[form](model), model, IMAGE.contiguous(memory_format=torch.channels_last))


class Pooled(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, **options)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding).mean(1)


@each_form
@pytest.mark.parametrize("options", [{}, {"norm": nn.LayerNorm(16)}, {"enable_nested_tensor": False}])
@pytest.mark.parametrize("example", [0, 1])
def test_a_padded_encoder_gives_the_eager_values_at_padded_positions(form, options, example):
    model, x = Pooled(**options).eval(), torch.randn(2, 8, 16)
    right = torch.arange(8) >= torch.tensor([[8], [3]])
    masks = [right, torch.zeros_like(right), right.flip(1)]
    fast = FORMS[form](model, x, masks[example])
    for mask in masks:
        if IS_OLD_TORCH and form != "copy":  # Dynamo cannot trace the check of the mask
            assert_near(fast(x, mask), model(x, mask), 1e-5)
        else:
            assert_same_behaviour(fast, model, x, mask)


@pytest.mark.parametrize("form", ["in place", "copy"])
@pytest.mark.parametrize("name", ["m²", "ﬁ", "größe", "a b", "it's", 'a"]\n', "class", "0", "_x", "a-b", "\\"])
def test_any_name_of_a_module_works(form, name):
    model = nn.Sequential(collections.OrderedDict([(name, nn.Linear(16, 16)), ("a_b", nn.Linear(16, 4))])).eval()
    fast = FORMS[form](model, X)
    for runner in (fast, pickle.loads(pickle.dumps(fast))):
        assert_same_behaviour(runner, model, X)


@pytest.mark.parametrize("name", ["float", "max", "torch", "input_0", "_buffers", "_1", "_output_0", "List", "größe"])
def test_any_name_of_an_argument_works(name):
    body = f"self.a(x).masked_fill({name} > 0, NONE).exp() * (x.size(0) if x.size(0) > 2 else 1)"
    exec(f"def forward(self, x, {name}): return {body}", namespace := {"NONE": -torch.inf})
    model = type("Model", (Lambda,), {"forward": namespace["forward"]})(None, a=nn.Linear(16, 16))
    fast = optimize(model, (X, X))
    assert_same_behaviour(fast, model, X, **{name: -X})
    for runner in scripted(fast) if name.isascii() else ():
        assert_same_behaviour(runner, model, X, -X)


class Key(str, enum.Enum):
    logits = "logits"


@pytest.mark.parametrize("key", [Key.logits, "it's\n", 3, (1, "a"), float("inf"), frozenset([1]), int, torch.float32])
def test_any_key_of_an_output_works(key):
    model = around(lambda self, x: {key: self.a(x)})
    fast = optimize(model, (X,))
    assert_same_behaviour(fast, model, X)
    assert type(next(iter(fast(X)))) is type(key)


def bert_and_a_call():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    return model, {"input_ids": torch.randint(50, (2, 6)), "attention_mask": torch.ones(2, 6).long().triu()}


@each_form
@pytest.mark.filterwarnings("error:torch_ext")
def test_no_check_keeps_an_ordinary_transformer_in_python(form):
    model, call = bert_and_a_call()
    fast = FORMS[form](model, *call.values())
    assert_same_behaviour(fast, model, *call.values())
    assert operators_run(fast, *call.values()).count("torch_ext::run_program") <= 2
    assert form == "backend" or "stays in Python" not in report(fast)


def test_a_copy_of_a_hugging_face_model_runs_after_export():
    model, call = bert_and_a_call()
    program = torch.export.export(optimize(model, (), call), (), call)
    torch.export.save(program, file := io.BytesIO())
    for each in (program, torch.export.load(file)):
        assert_same_behaviour(each.module(), model, **call)
