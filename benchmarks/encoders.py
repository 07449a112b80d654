"""Text encoders from token ids and a padding mask, in float32 and with int8 that needs no calibration."""

import copy
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from onnxruntime import quantization
from torch import Tensor, nn

import torch_ext
from benchmarks import models, peers, pretrained
from benchmarks.timing import OURS, Contest, Row, check_close

SIZES = [(models.MINILM, 1, 12), (models.MINILM, 16, 48), ("google-bert/bert-base-uncased", 8, 96)]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PADDED = [192, *range(27, 84, 4)]  # lengths


class Encoder(nn.Module):
    """It takes the ids and the mask as one tensor, as the peers' runners do."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(input_ids=x[0], attention_mask=x[1]).last_hidden_state


def _onnx_runtime_int8(path: Path) -> peers.Runner:
    quantization.quantize_dynamic(path, path.with_name("int8.onnx"))
    return peers.onnx_session(path.with_name("int8.onnx"))


def _ctranslate2_int8(name: str) -> peers.Runner:
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        encoder = ctranslate2.Encoder(folder, compute_type="int8", intra_threads=torch.get_num_threads())
    return lambda x: torch.from_numpy(
        np.asarray(
            encoder.forward_batch([ids[mask > 0].tolist() for ids, mask in zip(*x, strict=True)]).last_hidden_state
        )
    )


def contest(name: str, batch: int, length: int, precision: str) -> Contest:
    model, tokenizer = Encoder(name).eval(), transformers.AutoTokenizer.from_pretrained(name)
    texts = [" ".join(pretrained.sentences()[first : first + 12]) for first in range(0, 12 * batch, 12)]
    ids = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids
    mask = torch.ones_like(ids)
    mask[1::2, length * 5 // 6 :] = 0
    x, makers = torch.stack([ids, mask]), dict[str, Callable[[], peers.Runner]]()
    makers["ONNX Runtime"] = partial(
        peers.from_onnx, model, x, _onnx_runtime_int8 if precision == "int8" else peers.onnx_session
    )
    if precision == "float32" or torch.cpu._is_avx512_bf16_supported():
        makers["OpenVINO"] = partial(
            peers.from_onnx,
            model,
            x,
            partial(peers.openvino_request, precision="f32" if precision == "float32" else "bf16"),
        )
    if precision == "int8" and importlib.util.find_spec("ctranslate2"):
        makers["CTranslate2"] = partial(_ctranslate2_int8, name)
    runners: dict[str, Any] = {peer: make() for peer, make in makers.items()}
    runners[OURS], expected = (
        torch_ext.optimize(copy.deepcopy(model), inplace=True, precision=precision),
        model(x)[mask > 0],
    )
    errors = [f"{peer} {(run(x)[mask > 0] - expected).norm() / expected.norm():.1e}" for peer, run in runners.items()]
    calls: dict[str, Any] = {peer: partial(run, x) for peer, run in runners.items()}
    ours = calls.pop(OURS)
    return Contest(calls, ours, own_pools=True, note=f"errors: {', '.join(errors)}")


class Reranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(input_ids=x[0], attention_mask=x[1]).logits


def reranking(lengths: list[int]) -> Contest:
    model, tokenizer = Reranker().eval(), transformers.AutoTokenizer.from_pretrained(RERANKER)
    ids = torch.tensor(tokenizer(" ".join(pretrained.sentences()[:200]), verbose=False).input_ids)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    x = torch.stack([ids.unfold(0, max(lengths), 7)[: len(lengths)] * mask, mask.long()])
    runners = {
        "ONNX Runtime": peers.from_onnx(model, x),
        "OpenVINO": peers.from_onnx(model, x, peers.openvino_request),
        "eager": model,
    }
    ours = partial(torch_ext.optimize(copy.deepcopy(model), inplace=True), x)
    check_close(ours(), model(x))
    return Contest({name: partial(run, x) for name, run in runners.items()}, ours, own_pools=True)


def rows() -> Iterator[Row]:
    for precision in ("float32", "int8"):
        for name, batch, length in SIZES:
            label = f"{name.partition('/')[2]}, {batch}x{length}"
            yield Row(f"encoder {precision}", label, partial(contest, name, batch, length, precision))
    yield Row("reranker float32", "ms-marco-MiniLM-L6-v2, 16x192, two thirds padding", partial(reranking, PADDED))
    yield Row("reranker float32", "ms-marco-MiniLM-L6-v2, 1x32", partial(reranking, [32]))
