"""Models that are optimized in place, through their libraries' own entry points."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from networks import ready
from PIL import Image
from support import ROOT, assert_near, needs_torchscript

from torch_ext import optimize, report

slow, pretrained = pytest.mark.slow, pytest.mark.pretrained
PHOTOS = [Image.fromarray(skimage.data.chelsea()), Image.fromarray(skimage.data.astronaut())]
SENTENCES = ["Yes.", "A quiet and moving film.", "I have seldom been so bored for so long, and I left early.", "Fine"]
UNCOUNTED = ("aten::conv3d", "aten::conv1d", "aten::scaled_dot_product_attention")  # so none may be left
PRODUCTS = ("aten::conv2d", "aten::addmm", "aten::mm", "aten::bmm", "aten::baddbmm")


def left_to_pytorch(call):
    """The operations that PyTorch's profiler counts in its products, and whether it ran any that it cannot count."""
    with torch.profiler.profile(with_flops=True) as profile:
        call()
    uncounted = any(event.name in UNCOUNTED for event in profile.events())
    return sum(event.flops for event in profile.events() if event.name in PRODUCTS), uncounted


def before_and_after(model, call, plain_call=None):
    """The results of the call. At least 90% of its products move to our kernels, by both counts."""
    with torch.no_grad():
        expected, (whole, _) = (plain_call or call)(), left_to_pytorch(plain_call or call)
        optimize(model, inplace=True)
        call()  # a model that fills a cache in its first call is captured again in its second
        actual = call()
        left, uncounted = left_to_pytorch(call)
    assert left <= 0.1 * whole and not uncounted
    assert int(report(model).partition("%")[0]) >= 90
    return actual, expected


def assert_same_answers(actual, expected):
    assert [each["label"] for each in actual] == [each["label"] for each in expected] != []
    assert [each["score"] for each in actual] == pytest.approx([each["score"] for each in expected], abs=1e-5)


@pretrained
def test_image_classification_pipeline():
    pipe = transformers.pipeline("image-classification", "microsoft/resnet-50")
    assert_same_answers(*before_and_after(pipe.model, lambda: pipe(PHOTOS[0])))


@pretrained
def test_object_detection_pipeline():
    pipe = transformers.pipeline("object-detection", "facebook/detr-resnet-50")
    actual, expected = before_and_after(pipe.model, lambda: [found for photo in PHOTOS for found in pipe(photo)])
    assert_same_answers(actual, expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours["box"] == pytest.approx(theirs["box"], abs=1)


@pretrained
def test_text_classification_pipeline():
    pipe = transformers.pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert_same_answers(*before_and_after(pipe.model, lambda: pipe(SENTENCES) + pipe(SENTENCES, batch_size=2)))


@pretrained
def test_whisper_generates():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    time = np.arange(48_000) / 16_000
    sound = np.sin(2 * np.pi * 220 * time * (1 + time)) * np.sin(6 * time) ** 2
    extractor = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "language": "en"}
    assert torch.equal(*before_and_after(model, lambda: model.generate(features, **options)))


@pretrained
def test_dinov2():
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    batches = [torch.randn(1, 3, 224, 224), torch.randn(2, 3, 140, 182)]
    for pair in zip(*before_and_after(model, lambda: [model(x).last_hidden_state for x in batches]), strict=True):
        assert_near(*pair, 1e-5)


@pretrained
def test_sentence_embeddings():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    assert_near(*before_and_after(model, lambda: model.encode(SENTENCES, batch_size=2, convert_to_tensor=True)), 1e-5)


@pretrained
def test_embeddings_with_prompts_need_one_capture_and_later_processes_none(tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    monkeypatch.setenv("TORCH_EXT_CACHE_DIR", str(tmp_path))
    plain = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    for texts, captures in [(SENTENCES, 1), (SENTENCES[:1], 0)]:
        fast = optimize(copy.deepcopy(plain), inplace=True, fallback="error")
        for options in ({}, {"prompt": "query: "}, {"prompt": "A longer one: ", "task": "document"}):
            assert_near(*(each.encode(texts, convert_to_tensor=True, **options) for each in (fast, plain)), 1e-5)
        assert report(fast).count("  Captured") == captures


@pretrained
def test_features_of_a_timm_model():
    import timm

    model, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(1, 3, 96, 128)
    assert_near(*before_and_after(model, lambda: model.forward_features(x)), 1e-5)


@slow
def test_torchvision_detector():
    from torchvision.models import detection

    options = {"min_size": 192, "max_size": 256, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 3}
    model = ready(detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=4, **options))
    images = [torch.rand(3, 90, 131), torch.rand(3, 111, 80)]
    actual, expected = before_and_after(model, lambda: model(images))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@slow
def test_yolo_predicts_with_one_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(tmp_path)})
    from ultralytics import YOLO

    yolo = YOLO("yolo11n.yaml")
    with torch.no_grad():
        for module in yolo.model.modules():  # without statistics, activations fade and all boxes tie
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
        yolo.model.train()(torch.rand(2, 3, 256, 256))
    plain = copy.deepcopy(yolo)  # `predict` keeps a copy of the network, made on its first call

    def boxes(model):
        return model.predict(PHOTOS[0], conf=1e-6, max_det=5, verbose=False)[0].boxes.data

    actual, expected = before_and_after(yolo.model, lambda: boxes(yolo), lambda: boxes(plain))
    assert len(expected) == 5
    assert_near(actual, expected, 1e-3)  # with these random weights, PyTorch's own is 1e-4 from float64
    assert "stays in Python" not in report(yolo)
    optimize(plain.model, inplace=True)
    boxes(plain)
    assert "yolo.predictor = None" in report(plain.model)


@needs_torchscript  # to import MONAI
def test_sliding_windows_over_a_volume():
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import UNet

    model, volume = UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=1).eval(), torch.randn(1, 1, 24, 28, 16)
    assert_near(*before_and_after(model, lambda: sliding_window_inference(volume, (16, 16, 16), 2, model)), 1e-5)


@pretrained
@pytest.mark.parametrize(
    ("example", "answer"), [("chat", "torch_ext: "), ("detect", "% cat at"), ("sentiment", "NEGATIVE: I have")]
)
def test_example(example, answer):
    assert answer in subprocess.check_output([sys.executable, ROOT / "examples" / f"{example}.py"], text=True)
