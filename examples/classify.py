"""Classifies a photograph with a pretrained ResNet-18, in stock PyTorch, on torch_ext, and in int8."""

import argparse
import io
import statistics
import time

import cv2
import numpy as np
import skimage.data
import timm
import torch
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

import torch_ext
from torch_ext._library import native

MODEL = "resnet18.a1_in1k"
LABELS = ResNet18_Weights.DEFAULT.meta["categories"]


def read_photo(path: str) -> torch.Tensor:
    """Upright 8-bit RGB, whatever the file's format, depth and orientation."""
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
    if pixels is None:
        raise OSError("it is not an image in a known format")
    return v2.functional.to_image(pixels)


def saved_and_reloaded(model: torch.nn.Module, x: torch.Tensor) -> tuple[torch.nn.Module, int]:
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module(), len(file.getvalue())


def median_milliseconds(models: dict[str, torch.nn.Module], x: torch.Tensor) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(25):
        for name, model in models.items():
            start = time.perf_counter()
            model(x)
            times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="default: scikit-image's cat")
    path = parser.parse_args().image
    try:
        pixels = read_photo(path) if path else v2.functional.to_image(skimage.data.chelsea())
    except (OSError, cv2.error) as error:
        parser.error(f"cannot read {path}: {error}")

    torch.set_grad_enabled(False)
    model = timm.create_model(MODEL, pretrained=True).eval()
    normalize = v2.Compose(
        [v2.ToDtype(torch.float32, scale=True), v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])]
    )
    x = normalize(v2.CenterCrop(224)(v2.Resize(236)(pixels)))[None]
    others = [v2.functional.to_image(getattr(skimage.data, name)()) for name in ("astronaut", "coffee", "rocket")]
    torch.manual_seed(0)
    calibration = [torch.stack([normalize(v2.RandomResizedCrop(224)(other)) for other in others]) for _ in range(6)]

    fast, fast_bytes = saved_and_reloaded(torch_ext.optimize(model, (x,)), x)
    small, small_bytes = saved_and_reloaded(torch_ext.quantize(model, calibration), x)
    expected = model(x)
    print(f"\n{MODEL}, exported, saved and reloaded, on {native.target()} with {torch.get_num_threads()} threads")
    for share, index in zip(*fast(x)[0].softmax(0).topk(5), strict=True):
        print(f"  {share:6.1%}  {LABELS[index]}")
    times = median_milliseconds({"PyTorch": model, "torch_ext": fast, "int8": small}, x)
    print(f"PyTorch   {times['PyTorch']:6.1f} ms")
    for name, variant, size in [("torch_ext", fast, fast_bytes), ("int8", small, small_bytes)]:
        logits = variant(x)
        print(
            f"{name:<9} {times[name]:6.1f} ms  {times['PyTorch'] / times[name]:.1f}x  {size / 1e6:.0f} MB  "
            f"{LABELS[logits.argmax()]}  largest difference in a logit {(logits - expected).abs().max():.1e}"
        )


if __name__ == "__main__":
    main()
