"""Times transformers' `generate` against its peers: `python -m benchmarks generation [model ...]`.

The peers are optional: `pip install ctranslate2 gguf llama-cpp-python`.
"""

import argparse
import importlib.util
import itertools
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_ext
from benchmarks import generation_peers as peers
from benchmarks import report
from benchmarks.generation_peers import Generate
from benchmarks.timing import OURS, REST_SECONDS, machine, machine_limits, set_up

MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
}
CASES = {"short": (1, 32, 1), "long": (1, 900, 1), "batch": (8, 32, 1), "beams": (1, 32, 4)}  # batch, prompt, beams
NEW_TOKENS = 48
TEXT = "The river runs down from the hills, past the old mill and the market, and on through the fields to the sea. "
SPEECH_START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def _generate(model: Any, prompts: Tensor, count: int, beams: int) -> list[int]:
    given = {"language": "en"} if prompts.is_floating_point() else {"attention_mask": torch.ones_like(prompts)}
    tokens = model.generate(
        prompts, **given, min_new_tokens=count, max_new_tokens=count, num_beams=beams, do_sample=False
    )
    return tokens[0, -count:].tolist()


def _contenders(key: str, precision: str) -> tuple[Any, Any, dict[str, Generate]]:
    import transformers

    name, kind = MODELS[key]
    model, tokenizer = (
        getattr(transformers, kind).from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    found = {OURS: partial(_generate, model)}
    if importlib.util.find_spec("ctranslate2"):
        found["CTranslate2"] = peers.ctranslate2(name, model, precision, tokenizer.convert_tokens_to_ids(SPEECH_START))
    if importlib.util.find_spec("llama_cpp") and model.config.model_type == "llama":
        found["llama.cpp"] = peers.llama_cpp(model, "Q8_0" if precision == "int8" else "BF16")
    return torch_ext.optimize(model, inplace=True, precision=precision), tokenizer, found  # type: ignore[return-value]


def _measure(calls: dict[str, Generate], prompts: Tensor, beams: int, rounds: int) -> dict[str, dict[str, float]]:
    """The first token is the prompt's work, and the others are decoding."""
    tokens = {name: call(prompts, NEW_TOKENS, beams) for name, call in calls.items()}
    if any(len(each) != NEW_TOKENS for each in tokens.values()):
        raise AssertionError(f"the contenders made different counts of tokens: {tokens}")
    times: dict[Any, list[float]] = {}
    for _, name, count in itertools.product(range(rounds), calls, (1, NEW_TOKENS)):
        time.sleep(REST_SECONDS)
        start = time.perf_counter()
        calls[name](prompts, count, beams)
        times.setdefault((name, count), []).append(time.perf_counter() - start)
    results = {}
    for name in calls:
        first, whole = (statistics.median(times[name, count]) for count in (1, NEW_TOKENS))
        same = next((n for n, (a, b) in enumerate(zip(tokens[name], tokens[OURS], strict=True)) if a != b), NEW_TOKENS)
        results[name] = {"seconds": whole, "prompt": first, "step": (whole - first) / (NEW_TOKENS - 1), "same": same}
    return results


def _bytes_of_a_step(model: Any, precision: str) -> int:
    """Of the matrices that a decoding step multiplies by, leaving out the cache."""
    body = model.get_decoder() if model.config.is_encoder_decoder else model
    cached = ("encoder_attn.k_", "encoder_attn.v_", "EncDecAttention.k", "EncDecAttention.v")
    layers = [
        m
        for name, m in body.named_modules()
        if not isinstance(m, torch.nn.Embedding) and not any(x in name for x in cached)
    ]
    weights = {w for layer in (*layers, model.get_output_embeddings()) for w in layer.parameters(False) if w.dim() == 2}
    return sum(w.numel() if precision == "int8" else w.nbytes for w in weights)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks generation", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--precisions", nargs="+", default=["float32", "int8"])
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=report.RESULTS / "generation", help="gets .json")
    options = parser.parse_args(arguments)
    set_up()
    torch.set_num_threads(2)
    bandwidth, rows = machine_limits()["bandwidth"], []
    print(f"{machine()}, bandwidth {bandwidth / 1e9:.0f} GB/s")
    for key, precision in itertools.product(options.models or MODELS, options.precisions):
        model, tokenizer, calls = _contenders(key, precision)
        for case in (each for each in options.cases if (key, each) != ("whisper", "long")):
            batch, length, beams = CASES[case]
            ids = torch.tensor(tokenizer(TEXT * 60, add_special_tokens=False).input_ids)
            prompts = (
                torch.randn(batch, 80, 3000) if key == "whisper" else ids.unfold(0, length, 1)[:batch].contiguous()
            )
            able = {name: call for name, call in calls.items() if name != "llama.cpp" or batch == beams == 1}
            found = _measure(able, prompts, beams, options.rounds)
            best = min((each["seconds"] for name, each in found.items() if name != OURS), default=float("nan"))
            share = _bytes_of_a_step(model, precision) / found[OURS]["step"] / bandwidth
            rows.append(
                {
                    "model": key,
                    "precision": precision,
                    "case": case,
                    "ratio": best / found[OURS]["seconds"],
                    "share": share,
                    **found,
                }
            )
            figures = (
                f"{name} {x['prompt'] * 1e3:.0f} ms + {batch / x['step']:.0f} tokens/s ({x['same']} alike)"
                for name, x in found.items()
            )
            print(
                f"{key} {precision} {case}: {rows[-1]['ratio']:.2f}x, {share:.0%} of bandwidth; {'; '.join(figures)}",
                flush=True,
            )
    report.save(options.output, bandwidth=bandwidth, rows=rows)
