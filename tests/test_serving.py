"""A model that is optimized in place stays fast whatever calls come, and its report says what runs where."""

import _thread
import copy
import signal
import threading
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from networks import Lambda, assert_same_behaviour, operators_run, stages_run
from support import IS_OLD_TORCH
from torch import nn

from torch_ext import optimize, profile, report
from torch_ext._library import native
from torch_ext._passes import precision
from torch_ext._runtime import in_place

pytestmark = pytest.mark.usefixtures("no_grad")
BERT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}


def twins(model, **options):
    return optimize(copy.deepcopy(model.eval()), inplace=True, **options), model


def captures(model):
    return report(model).count("  Captured")


def test_one_capture_serves_every_batch_size_and_length():
    layers = {"a": nn.Linear(8, 8), "norm": nn.LayerNorm(8)}
    fast, plain = twins(Lambda(lambda m, x: m.norm(m.a(x).relu() + x).sum(1), **layers), fallback="error")
    for sizes in [(1, 1), (3, 7), (0, 4), (2, 0), (1, 9)]:
        assert_same_behaviour(fast, plain, torch.randn(*sizes, 8))
    assert captures(fast) == 1


@pytest.mark.parametrize(
    "question",
    [
        lambda x: x.size(0) == 1,
        lambda x: x.size(1) <= 3 <= x.size(1),
        lambda x: x.size(0) * 2 == x.size(1) - 1,
        lambda x: len(list(x.unbind(1))) == 3,
        lambda x: x.stride(0) == 24,
    ],
    ids=["equality", "two bounds", "relation", "loop", "stride"],
)
def test_a_size_that_the_python_fixes_is_guarded(question):
    fast, plain = twins(Lambda(lambda m, x: m.a(x) if question(x) else -m.a(x), a=nn.Linear(8, 8)))
    for sizes in [(1, 3), (2, 3), (1, 4), (2, 5), (1, 3)]:
        assert_same_behaviour(fast, plain, torch.randn(*sizes, 8))


def test_an_encoder_takes_one_token_with_the_same_capture():
    fast, plain = twins(transformers.BertModel(transformers.BertConfig(**BERT)), fallback="error")
    for sizes in [(1, 1), (2, 5), (3, 1)]:
        assert_same_behaviour(fast, plain, torch.randint(50, sizes), torch.ones(sizes, dtype=torch.long))
    assert captures(fast) == 1


class Chains(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)

    def forward(self, x, mask, flag):
        kept = x.size(1) > 1 and mask is None and flag
        y = self.a(x) * (2 if kept else 3)
        if x.size(1) > 2 and flag:
            y = y + 1
        if (x.size(1) > 3 and flag) or mask is not None:
            y = y.relu()
        return y * (5 if kept is None else 1)


@pytest.mark.parametrize("flag", [True, False, None])
@pytest.mark.parametrize("mask", [None, torch.ones(1)], ids=["no mask", "mask"])
def test_a_question_goes_unguarded_only_if_its_answer_cannot_matter(mask, flag):
    fast, plain = twins(Chains())
    for length in (1, 5, 2, 3):
        assert_same_behaviour(fast, plain, torch.randn(2, length, 8), mask, flag)


def test_a_float_argument_is_guarded_by_its_exact_value():
    fast, plain = twins(Lambda(lambda m, pair: (m.a(pair[0]) / pair[1]).nan_to_num(0, 1, -1), a=nn.Linear(8, 8)))
    for divisor in [0.0, -0.0, float("nan"), 2.0] * 2:
        assert_same_behaviour(fast, plain, (torch.randn(3, 8), divisor))
    assert captures(fast) == 4


def test_ragged_bags_need_one_capture():
    def forward(self, ids):
        start = torch.zeros(1, dtype=torch.long)
        return self.head(torch.cat([bag(each, start) for bag, each in zip(self.bags, ids, strict=True)], 1))

    bags = nn.ModuleList(nn.EmbeddingBag(50, 16) for _ in range(3))
    fast, plain = twins(Lambda(forward, bags=bags, head=nn.Linear(48, 8)))
    for _ in range(20):
        assert_same_behaviour(fast, plain, [torch.randint(50, (int(size),)) for size in torch.randint(4, (3,))])
    assert captures(fast) == 1


class Adapted(nn.Module):
    def __init__(self, factor=lambda name: 1):
        super().__init__()
        self.base, self.active, self.factor = nn.Linear(8, 8), "first", factor
        shapes = {"first": 2, "second": 2, "third": 2, "wider": 4}
        self.adapters = nn.ModuleDict({n: nn.Sequential(nn.Linear(8, r), nn.Linear(r, 8)) for n, r in shapes.items()})

    def forward(self, x):
        return self.base(x) + self.adapters[self.active](x) * self.factor(self.active)


@pytest.mark.parametrize(
    ("factor", "expected"), [(lambda name: 1, 2), (lambda name: 1 + (name == "third"), 3), (len, 3)]
)
def test_another_adapter_of_one_shape_needs_no_capture(factor, expected):
    fast, plain = twins(Adapted(factor))
    for name in ("first", "second", "third", "wider", "first"):
        fast.active = plain.active = name
        assert_same_behaviour(fast, plain, x := torch.randn(3, 8))
        assert f"adapters.{name}.0" in dict(stages_run(fast, x))
    assert captures(fast) == expected


@pytest.mark.skipif(IS_OLD_TORCH, reason="peft refuses the torchao that this torch needs")
def test_peft_switches_adapters_without_a_capture():
    import peft

    settings = peft.LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.BertModel(transformers.BertConfig(**BERT)), settings, "french")
    model.add_adapter("german", settings)
    fast, plain = twins(model)
    for name in ("french", "german", "french"):
        fast.set_adapter(name), plain.set_adapter(name)
        assert_same_behaviour(fast, plain, input_ids=torch.randint(50, (2, 5)))
    assert captures(fast) == 1


def test_hidden_states_leave_the_model_one_call_of_the_engine():
    fast, plain = twins(transformers.BertModel(transformers.BertConfig(**BERT)), fallback="error")
    ids = torch.randint(50, (1, 9))
    for options in ({}, {"output_hidden_states": True}, {}):
        assert_same_behaviour(fast, plain, ids, **options)
    assert operators_run(fast, ids).count("torch_ext::run_program") == 1


def test_a_module_with_a_hook_keeps_its_attention_on_our_kernels():
    attention = Lambda(lambda m, x: F.scaled_dot_product_attention(y := m.a(x), y, y), a=nn.Linear(8, 8))
    fast, seen = optimize(nn.Sequential(attention).eval(), inplace=True, fallback="error"), []
    attention.register_forward_hook(lambda _, __, y: seen.append(y))
    for _ in range(3):
        assert "attention" in dict(stages_run(fast, torch.randn(1, 2, 5, 8))).values()
    assert len(seen) == 3


@pytest.mark.parametrize("inplace", [False, True])
def test_a_fallback_can_be_an_error(inplace):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.RNN(8, 8)).eval(), torch.randn(3, 2, 8)
    with pytest.raises(RuntimeError, match=r"'1'.*no kernel"):
        optimize(model, (x,), inplace=inplace, fallback="error")
    with pytest.raises(ValueError, match="'warn' or 'error'"):
        optimize(model, inplace=True, fallback="raise")


def test_the_report_counts_all_work_and_names_each_guard(monkeypatch):
    def forward(self, x):
        y = self.a(x)
        return torch.zeros_like(y).index_add(0, torch.arange(4000) % 4, y.repeat(1000, 1).sort(1).values) * self.gain

    monkeypatch.setattr(in_place, "MOST_CAPTURES", 2)
    model = optimize(Lambda(forward, a=nn.Linear(8, 8)), inplace=True)
    with pytest.warns(UserWarning, match="captured 2 times"):
        for model.gain in (1.0, 2.0, 3.0):
            model(torch.randn(4, 8))
    text = report(model)
    assert int(text.partition("%")[0]) < 50 and "sort" in text.splitlines()[1]
    assert "1 x it has been captured 2 times" in text.splitlines()[2]
    assert "their guard on module.gain" in text and "What to do" in text


def test_an_interrupt_ends_a_capture_and_leaves_the_model_usable(request):
    fast, plain = twins(nn.Sequential(*(nn.Linear(8, 8) for _ in range(300))))
    # A shell's background job starts with the signal ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        fast(torch.randn(2, 8))
        time.sleep(5)
    assert "has not been called" in report(fast)
    del fast[3:], plain[3:]
    assert_same_behaviour(fast, plain, torch.randn(2, 8))


def test_a_large_model_keeps_no_packed_copy(monkeypatch, target):
    monkeypatch.setattr(precision, "MOST_PACKED_BYTES", 1000)
    fast, plain = twins(nn.Sequential(nn.Linear(300, 70), nn.GELU(), nn.Linear(70, 33)))
    before = native.packed_bytes()
    for rows in (1, 9, 130, 1000):
        assert_same_behaviour(fast, plain, torch.randn(rows, 300))
    assert native.packed_bytes() <= before


def test_profile_takes_a_function_and_sums_by_kind():
    fast, _ = twins(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)))
    rows = profile(lambda: [fast(torch.ones(size, 8)).sort() for size in (5, 6, 7, 8)])
    assert [row.name for row in rows if row.kind == "linear"] == ["0", "2"]
    assert {"linear", "layer_norm", "aten::sort"} <= rows.seconds_by_kind.keys() and "Kind of layer" in repr(rows)
