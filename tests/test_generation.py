"""transformers' `generate` on tiny random models of many families, against eager PyTorch."""

import copy

import pytest
import torch
import transformers
from networks import on_our_kernels, operators_run
from support import IS_OLD_TORCH, assert_near

from torch_ext import optimize, report
from torch_ext._library import native

pytestmark = pytest.mark.usefixtures("no_grad")
DECODER = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 90,
}
GROUPED = DECODER | {"num_key_value_heads": 2}
BOTH = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 40))
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "mistral": GROUPED | {"sliding_window": 8},
    "gemma2": GROUPED | {"head_dim": 16, "sliding_window": 8, "attn_implementation": "eager"},
    "phi": DECODER,
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 4, "vocab_size": 90},
    "opt": {**DECODER, "ffn_dim": 80, "word_embed_proj_dim": 32},
    "falcon": {name: DECODER[name] for name in DECODER if name != "intermediate_size"},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 40,
        "num_layers": 1,
        "num_heads": 4,
        "vocab_size": 90,
        "decoder_start_token_id": 0,
    },
    "bart": {"d_model": 32, "vocab_size": 90, **BOTH},
    "whisper": {
        "d_model": 32,
        "vocab_size": 90,
        "max_source_positions": 20,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
        **BOTH,
    },
}
QUICK = ("llama", "gpt2", "t5")
each_family = pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)


def tiny(family, dtype=torch.float32):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family], **TOKENS)
    kind = "SpeechSeq2Seq" if family == "whisper" else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.1
    return model.to(dtype)


def twins(family, dtype=torch.float32, **options):
    """The first one raises if it leaves a layer to PyTorch."""
    plain = tiny(family, dtype)
    return optimize(copy.deepcopy(plain), inplace=True, fallback="error", **options), plain


def prompt(model, batch=1, length=6):
    if model.config.model_type == "whisper":
        return {"input_features": torch.randn(batch, 80, 40, dtype=model.dtype)}
    mask = torch.arange(length) >= torch.arange(batch)[:, None]  # padded on the left
    return {"input_ids": torch.randint(3, 90, (batch, length)) * mask, "attention_mask": mask.long()}


def generated(model, given, count=7, **options):
    torch.manual_seed(1)
    options |= {
        "min_new_tokens": count,
        "max_new_tokens": count,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return model.generate(**given, **options)


def assert_generates_alike(fast, plain, given, **options):
    with on_our_kernels():
        actual = generated(fast, given, **copy.deepcopy(options))
    expected = generated(plain, given, **copy.deepcopy(options))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_near(torch.cat(actual.logits), torch.cat(expected.logits), 2e-5)
    return actual


def engine_calls_of_a_step(fast, given, **options):
    longer, shorter = (operators_run(lambda count=count: generated(fast, given, count, **options)) for count in (7, 6))
    return longer.count("torch_ext::run_program") - shorter.count("torch_ext::run_program"), longer


@each_family
def test_a_step_gives_eagers_logits_in_at_most_two_engine_calls(family):
    fast, plain = twins(family)
    assert_generates_alike(fast, plain, given := prompt(plain))
    calls, run = engine_calls_of_a_step(fast, given)
    assert calls <= 2 or family == "mixtral", report(fast)
    assert not {"aten::mm", "aten::addmm", "aten::bmm", "aten::_grouped_mm"} & set(run), report(fast)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "t5", "whisper", "gemma2", "mixtral"))],
)
def test_a_narrow_model_is_as_close_to_float32_as_eager_is(family, dtype):
    fast, plain = twins(family, dtype)
    wide, given = copy.deepcopy(plain).float(), prompt(plain, 2, 12)
    given |= {"decoder_input_ids": torch.randint(3, 90, (2, 5))} if plain.config.is_encoder_decoder else {}
    exact = wide(**{name: x.float() if x.is_floating_point() else x for name, x in given.items()}).logits
    with on_our_kernels():
        actual = fast(**given).logits
    assert actual.dtype == dtype
    assert (actual - exact).norm() <= (plain(**given).logits - exact).norm()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(
    ("batch", "options"),
    [(3, {}), (1, {"do_sample": True}), (2, {"num_beams": 3}), (2, {"cache_implementation": "static"})],
    ids=["padded", "sampling", "beams", "static cache"],
)
def test_each_way_to_generate(family, batch, options):
    fast, plain = twins(family)
    assert_generates_alike(fast, plain, prompt(plain, batch), **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param(
            "llama",
            {"cache_implementation": "static"},
            marks=pytest.mark.skipif(IS_OLD_TORCH, reason="each layer is captured on its own there"),
        ),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in FAMILIES),
        pytest.param("t5", {"num_beams": 3}, marks=pytest.mark.slow),
    ],
)
def test_a_step_needs_no_new_plan(family, options):
    fast, plain = twins(family)
    assert_generates_alike(fast, plain, given := prompt(plain, 2), count=30, **options)
    before = native.plans_made()
    generated(fast, given, count=60, **options)
    assert native.plans_made() - before <= 2  # a static cache has a new size
    assert engine_calls_of_a_step(fast, given, **options)[0] <= 2 or family == "mixtral"


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=["dynamic", "static"])
def test_a_long_sliding_window(monkeypatch, options):
    monkeypatch.setitem(FAMILIES, "mistral", GROUPED | {"sliding_window": 40, "head_dim": 128})
    fast, plain = twins("mistral")
    cache = assert_generates_alike(fast, plain, prompt(plain, 2, 30), count=60, **options).past_key_values
    assert options or cache.layers[0].keys.storage_offset() > 128
    assert report(fast).count("  Captured") <= 4, report(fast)


def test_a_window_that_is_not_full_needs_one_capture_for_the_prompt_and_one_for_a_step(monkeypatch):
    monkeypatch.setitem(FAMILIES, "mistral", GROUPED | {"sliding_window": 99})
    fast, plain = twins("mistral")
    for batch, length in [(2, 6), (3, 11)]:
        assert_generates_alike(fast, plain, prompt(plain, batch, length))
    assert report(fast).count("  Captured") == 2, report(fast)


def test_a_cache_serves_later_turns_and_two_continuations():
    fast, plain = twins("llama")
    first = assert_generates_alike(fast, plain, prompt(plain))
    for _ in range(2):
        ids = torch.cat([first.sequences, torch.randint(3, 90, (1, 3))], 1)
        assert_generates_alike(fast, plain, {"input_ids": ids}, past_key_values=first.past_key_values)


@pytest.mark.slow
def test_assisted_decoding_gives_the_greedy_tokens():
    (fast, plain), (assistant, _) = twins("llama"), twins("llama")
    given = prompt(plain)
    assert torch.equal(generated(fast, given, assistant_model=assistant).sequences, generated(plain, given).sequences)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), *(pytest.param(*x, marks=pytest.mark.slow) for x in [("gpt2", {}), ("llama", {"num_beams": 3})])],
)
def test_a_long_cache_grows_in_place_with_two_captures(family, options):
    fast, plain = twins(family)
    for length in (6, 200):
        cache = assert_generates_alike(fast, plain, prompt(plain, 2, length), count=40, **options).past_key_values
    assert cache.layers[0].keys.is_contiguous() == bool(options)
    assert report(fast).count("  Captured") == 2
