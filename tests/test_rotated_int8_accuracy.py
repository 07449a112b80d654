"""`precision="int8"` on trained models and real data, with this CPU's activations and with those of VNNI."""

import io

import pytest
import torch
import transformers

from benchmarks import models, pretrained
from torch_ext import optimize
from torch_ext._library import native

pytestmark = [pytest.mark.pretrained, pytest.mark.usefixtures("no_grad")]
TARGETS = ("", "emulated")  # this CPU's best, and one with a dot product of bytes


def real_text(name, count, length):
    texts = [" ".join(pretrained.sentences()[first : first + 12]) for first in range(0, 12 * count, 12)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids


def on_each_target(call):
    for target in TARGETS:
        native.force_target(target)
        yield call()


@pytest.mark.parametrize("name", [models.MINILM, "google-bert/bert-base-uncased"])
def test_an_encoder_errs_by_under_4_percent(name, record_property):
    model, ids = transformers.AutoModel.from_pretrained(name), real_text(name, 2, 64)
    expected = model(ids)[0]
    optimize(model, inplace=True, precision="int8")
    errors = [float((y - expected).norm() / expected.norm()) for y in on_each_target(lambda: model(ids)[0])]
    record_property("errors", errors)
    assert max(errors) < 0.04


def test_a_language_model_keeps_its_distribution(record_property):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), real_text(name, 2, 96)
    expected = model(ids, use_cache=False).logits.log_softmax(-1)
    optimize(model, inplace=True, precision="int8")
    results = on_each_target(lambda: model(ids, use_cache=False).logits.log_softmax(-1))
    divergences = [float((expected.exp() * (expected - y)).sum(-1).mean()) for y in results]
    record_property("divergences", divergences)
    assert max(divergences) < 0.005


def test_a_transcript_is_unchanged():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(models.WHISPER)
    speech = torch.cat(pretrained.samples("whisper_encoder"))
    expected = model.generate(speech, language="en")
    assert torch.equal(optimize(model, inplace=True, precision="int8").generate(speech, language="en"), expected)


def test_the_file_is_at_most_30_percent_of_the_float_one(record_property):
    model, sizes = transformers.AutoModel.from_pretrained(models.MINILM), []
    for each in (model, optimize(model, (real_text(models.MINILM, 2, 16),), precision="int8")):
        torch.save(each.state_dict(), file := io.BytesIO())
        sizes.append(file.tell())
    record_property("sizes", sizes)
    assert sizes[1] <= 0.3 * sizes[0]
