"""How closely int8 models agree with their float originals: `python -m benchmarks.accuracy`.

The data is crops of the photographs that ship with scikit-image. No photograph is in both sets.
"""

import logging
import warnings
from typing import NamedTuple

import skimage.data
import timm
import torch
import transformers
from torchvision.transforms import v2

import torch_ext
from benchmarks import peers

MODELS = ["timm/resnet18.a1_in1k", "microsoft/resnet-50"]
CALIBRATION_PHOTOS = ["astronaut", "rocket", "immunohistochemistry", "grass", "coins"]
TEST_PHOTOS = ["chelsea", "coffee", "camera", "brick", "clock"]
BATCH = 8


class Agreement(NamedTuple):
    error: float  # of the logits, relative, in the 2-norm
    agreement: float  # share of crops with the same top class


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def crops(photos: list[str], each: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    crop = v2.Compose(
        [v2.ToImage(), v2.RGB(), v2.RandomResizedCrop(224, (0.2, 1)), v2.ToDtype(torch.float32, True), normalize]
    )
    images = [getattr(skimage.data, name)() for name in photos]
    return list(torch.stack([crop(image) for _ in range(each) for image in images]).split(BATCH))


def pretrained(name: str) -> torch.nn.Module:
    if name.startswith("timm/"):
        return timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    return Logits(transformers.AutoModelForImageClassification.from_pretrained(name)).eval()


@torch.no_grad()
def compare(name: str) -> dict[str, Agreement]:
    model = pretrained(name)
    calibration, test = crops(CALIBRATION_PHOTOS, 8), crops(TEST_PHOTOS, 64)
    expected = torch.cat([model(batch) for batch in test])
    runners = {
        "torch_ext": torch_ext.quantize(model, calibration),
        "ONNX Runtime": peers.from_onnx_int8(model, calibration),
    }
    results = {}
    for label, runner in runners.items():
        logits = torch.cat([runner(batch) for batch in test])
        same = (logits.argmax(1) == expected.argmax(1)).double().mean()
        results[label] = Agreement(float((logits - expected).norm() / expected.norm()), float(same))
    return results


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for model_name in MODELS:
        for contender, result in compare(model_name).items():
            print(f"{model_name:<24} {contender:<13} logit error {result.error:.2%}, same top-1 {result.agreement:.1%}")
