"""Trained networks, and real data for them. No sample is both for calibration and for testing.

The photographs ship with scikit-image, and the sentences are from Python's manual. The speech is LibriVox's, from
Debian's `pocketsphinx-testdata`.
"""

import re
from pathlib import Path
from pydoc_data.topics import topics

import skimage.data
import timm
import torch
import transformers
from scipy.io import wavfile
from torch import Tensor, nn
from torchvision.transforms import v2

from benchmarks import models

CLASSIFIERS = ["timm/resnet18.a1_in1k", "microsoft/resnet-50"]
# Each with the relative error that int16 must stay within.
INT16_BOUNDS = dict.fromkeys(CLASSIFIERS, 5e-4) | dict.fromkeys(["dinov2_small", "minilm", "whisper_encoder"], 1.5e-3)
CALIBRATION_PHOTOS = ["astronaut", "rocket", "immunohistochemistry", "grass", "coins"]
TEST_PHOTOS = ["chelsea", "coffee", "camera", "brick", "clock"]
RECORDINGS = Path("/usr/share/pocketsphinx/test/data/librivox")


def model(name: str) -> nn.Module:
    if name.startswith("timm/"):
        return timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    if name in CLASSIFIERS:
        return models.FirstOutput(transformers.AutoModelForImageClassification.from_pretrained(name)).eval()
    return models.build(name)


def crops(photos: list[str], each: int) -> Tensor:
    torch.manual_seed(0)
    normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    crop = v2.Compose(
        [v2.ToImage(), v2.RGB(), v2.RandomResizedCrop(224, (0.2, 1)), v2.ToDtype(torch.float32, True), normalize]
    )
    images = [getattr(skimage.data, name)() for name in photos]
    return torch.stack([crop(image) for _ in range(each) for image in images])


def sentences() -> list[str]:
    prose = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,200}\.", prose)))


def _passages() -> Tensor:
    tokenizer, every = transformers.AutoTokenizer.from_pretrained(models.MINILM), sentences()
    texts = [" ".join(every[first : first + 14]) for first in range(0, 14 * 16, 14)]
    return tokenizer(texts, truncation=True, max_length=128, return_tensors="pt").input_ids


def _speech() -> Tensor:
    sounds = [wavfile.read(path)[1] / 32768 for path in sorted(RECORDINGS.glob("*.wav"))]
    if not sounds:
        raise FileNotFoundError("the recordings are missing: install Debian's pocketsphinx-testdata")
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(models.WHISPER)
    return extractor(sounds, sampling_rate=16_000, return_tensors="pt").input_features


def samples(name: str) -> tuple[Tensor, Tensor]:
    """To calibrate on, and to test on."""
    if name in ("minilm", "whisper_encoder"):
        both = _passages() if name == "minilm" else _speech()
        return both[::2], both[1::2]
    return crops(CALIBRATION_PHOTOS, 4), crops(TEST_PHOTOS, 2)
