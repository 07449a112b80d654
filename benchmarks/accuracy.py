"""How closely int8 classifiers agree with their float originals: `python -m benchmarks.accuracy`."""

from typing import NamedTuple

import torch

import torch_ext
from benchmarks import peers, pretrained
from benchmarks.timing import set_up

BATCH = 8


class Agreement(NamedTuple):
    error: float  # of the logits, relative, in the 2-norm
    agreement: float  # share of crops with the same top class


@torch.no_grad()
def compare(name: str) -> dict[str, Agreement]:
    model = pretrained.model(name)
    calibration = pretrained.crops(pretrained.CALIBRATION_PHOTOS, 8).split(BATCH)
    test = pretrained.crops(pretrained.TEST_PHOTOS, 64).split(BATCH)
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
    set_up()
    for model_name in pretrained.CLASSIFIERS:
        for contender, result in compare(model_name).items():
            print(f"{model_name:<24} {contender:<13} logit error {result.error:.2%}, same top-1 {result.agreement:.1%}")
