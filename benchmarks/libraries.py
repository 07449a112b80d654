"""Models that are optimized in place, through their libraries' own entry points, against the same calls in PyTorch."""

import copy
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import skimage.data
import torch
from PIL import Image
from torch import nn

import torch_ext
from benchmarks import models
from benchmarks.timing import Contest, Row

SENTENCES = ["Yes.", "A quiet and moving film.", "I have seldom been so bored for so long, and I left early."]
Use = tuple[nn.Module, Callable[[], Any]]  # a model, and a call that reaches it


def _photo() -> Image.Image:
    return Image.fromarray(skimage.data.chelsea())


def _pipeline(task: str, name: str) -> Use:
    import transformers

    pipe = transformers.pipeline(task, name)
    return pipe.model, partial(pipe, SENTENCES if task.startswith("text") else _photo())


def _whisper() -> Use:
    import transformers

    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    return model, partial(model.generate, torch.randn(1, 80, 3000), min_new_tokens=48, max_new_tokens=48, language="en")


def _sentences() -> Use:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    return model, partial(model.encode, SENTENCES)


def _features() -> Use:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return model, partial(model.forward_features, torch.randn(1, 3, 224, 224))


def _detector() -> Use:
    from torchvision.models import detection

    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None).eval()
    return model, partial(model, [torch.rand(3, 300, 400)])


def _yolo() -> Use:
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics import YOLO

    yolo = YOLO("yolo11n.yaml")
    yolo.model.load_state_dict(models.build("yolo11n").model.state_dict())
    return yolo.model, partial(yolo.predict, _photo(), verbose=False)


def _volume() -> Use:
    from monai.inferers import sliding_window_inference

    model = models.build("unet_3d")
    return model, partial(sliding_window_inference, torch.randn(1, 1, 96, 96, 64), (64, 64, 64), 2, model)


def _plain(name: str) -> Use:
    model = models.build(name)
    return model, partial(model, models.example(name))


USES: dict[str, Callable[[], Use]] = {
    "image classification": partial(_pipeline, "image-classification", "microsoft/resnet-50"),
    "object detection": partial(_pipeline, "object-detection", "facebook/detr-resnet-50"),
    "text classification": partial(
        _pipeline, "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ),
    "Whisper, 48 tokens": _whisper,
    "DINOv2": partial(_plain, "dinov2_small"),
    "sentence-transformers": _sentences,
    "timm features": _features,
    "Faster R-CNN": _detector,
    "YOLO11n": _yolo,
    "MONAI": _volume,
    "Swin-T": partial(_plain, "swin_t"),
}


def contest(use: Callable[[], Use]) -> Contest:
    """tests/test_libraries.py compares the results."""
    threads = torch.get_num_threads()
    (_, theirs), (model, ours) = use(), use()
    theirs()
    torch_ext.optimize(model, inplace=True)
    seconds = []
    for _ in range(2):
        torch.set_num_threads(threads)  # Ultralytics sets its own count on a first call
        start = time.perf_counter()
        ours()
        seconds.append(time.perf_counter() - start)
    share = torch_ext.report(model).partition(" ")[0]
    return Contest({"eager": theirs}, ours, note=f"{share} ours; first calls {seconds[0]:.1f} and {seconds[1]:.1f} s")


def against_a_copy(name: str) -> Contest:
    model, x = models.build(name), models.example(name)
    start = time.perf_counter()
    copied = torch_ext.optimize(model, (x,))
    note = f"the copy took {time.perf_counter() - start:.1f} s to make"
    return Contest(
        {"copy": partial(copied, x)},
        partial(torch_ext.optimize(copy.deepcopy(model), (x,), inplace=True), x),
        note=note,
    )


def rows() -> Iterator[Row]:
    yield from (Row("in place", name, partial(contest, use), 1) for name, use in USES.items())
    yield from (
        Row("in place and a copy", name, partial(against_a_copy, name)) for name in ("resnet18", "yolo11n", "swin_t")
    )
