"""bfloat16 and float16 models against eager PyTorch in the same dtype."""

import copy
from collections.abc import Iterator
from functools import partial

import torch

import torch_ext
from benchmarks import models
from benchmarks.timing import Contest, Row

NETWORKS = [
    *(("resnet50", 1), ("resnet50", 8), ("vgg11_bn_features", 1), ("mobilenet_v3_large", 1)),
    *(("vit_b_16", 1), ("whisper_encoder", 1), ("minilm", 1), ("minilm", 8)),
]
SUBJECTS = {"bfloat16": NETWORKS, "float16": [("resnet50", 1), ("minilm", 8)]}


def contest(name: str, batch: int, dtype: torch.dtype) -> Contest:
    model, x = models.build(name).to(dtype), models.example(name, batch)
    wide = x.to(dtype).float() if x.is_floating_point() else x
    x = x.to(dtype) if x.is_floating_point() else x
    exact = copy.deepcopy(model).float()(wide)
    calls = partial(model, x), partial(torch_ext.optimize(copy.deepcopy(model), inplace=True), x)
    eager, ours = (float((call() - exact).norm() / exact.norm()) for call in calls)
    if not ours <= eager:
        raise AssertionError(f"wrong result for {name}: the error is {ours:.1e}, and eager's is {eager:.1e}")
    return Contest({"eager": calls[0]}, calls[1], note=f"errors: eager {eager:.1e}, torch_ext {ours:.1e}")


def rows() -> Iterator[Row]:
    for dtype, networks in SUBJECTS.items():
        for name, batch in networks:
            yield Row(
                f"network {dtype}", f"{name}, batch {batch}", partial(contest, name, batch, getattr(torch, dtype))
            )
