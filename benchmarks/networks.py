import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch

import torch_ext
from benchmarks import accuracy, models, peers
from benchmarks.timing import OURS, Contest, Row, check_close

# Each kind with its networks, and its target in float32.
KINDS = {
    "3x3 layers": (["resnet18", "vgg11_bn_features", "inception_v3"], 1.7),
    "1x1 layers": (["resnet50", "resnext50_32x4d", "convnext_tiny"], 1.3),
    "mobile": (["mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small", "mnasnet1_0", "shufflenet_v2_x1_0"], 1.35),
    "dense prediction": (
        ["unet", "yolo11n", "deeplabv3_mobilenet", "unet_3d", "vae_decoder", "upscaler", "vocoder", "crnn"],
        1.7,
    ),
    "attention": (["dinov2_small", "vit_b_16", "whisper_encoder", "minilm", "swin_t"], 1.15),
    "others": (
        ["alexnet", "densenet121", "efficientnet_b0", "googlenet", "regnet_y_400mf", "squeezenet1_1"],
        None,
    ),
}
# Random weights amplify rounding, so int8 is held to what the peers reach. benchmarks.accuracy uses trained ones.
INT8_ERROR_OVER_PEERS = 1.5
LARGEST_INT8_ERROR = 0.5  # an output of zeros has 1


def _working(
    makers: dict[str, Callable[[], peers.Runner]], x: torch.Tensor
) -> tuple[dict[str, Callable[[], torch.Tensor]], str]:
    """The peers that can run this network, and a note naming those that cannot."""
    calls, failed = {}, []
    for name, make in makers.items():
        try:
            call = partial(make(), x)
            call(), call()  # TorchScript optimizes on its second run
            calls[name] = call
        except Exception as error:
            print(f"\n{name} cannot run this network: {str(error)[:200]}", file=sys.stderr)
            failed.append(f"{name} failed")
    return calls, ", ".join(failed)


def _model_and_input(name: str, batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    if name in accuracy.MODELS:  # trained layers leave more zeros than random ones
        return accuracy.pretrained(name), accuracy.crops(accuracy.TEST_PHOTOS, 2)[0][:batch].contiguous()
    return models.build(name), models.example(name, batch)


def _errors(calls: dict[str, Callable[[], torch.Tensor]], expected: torch.Tensor) -> dict[str, float]:
    return {name: float((call() - expected).norm() / expected.norm()) for name, call in calls.items()}


def _note(failed: str, errors: dict[str, float]) -> str:
    return "; ".join(
        filter(None, [failed, "errors " + ", ".join(f"{name} {each:.1e}" for name, each in errors.items())])
    )


def contest(name: str, batch: int, int8: bool, with_inductor: bool) -> Contest:
    model, x = _model_and_input(name, batch)
    expected, optimized = model(x), torch_ext.optimize(model, (x,))
    if not optimized.report.startswith("The model runs as one graph"):  # it keeps state, and in place is one graph
        optimized = torch_ext.optimize(copy.deepcopy(model), (x,), inplace=True)
    fast = partial(optimized, x)
    check_close(fast(), expected, 1e-3)
    if not int8:
        makers = {
            "eager": lambda: model,
            "TorchScript": partial(peers.torchscript, model, x),
            "ONNX Runtime": partial(peers.from_onnx, model, x),
            "OpenVINO": partial(peers.from_onnx, model, x, peers.openvino_request),
        }
        calls, failed = _working(makers | ({"Inductor": partial(peers.inductor, model, x)} if with_inductor else {}), x)
        return Contest(calls, fast, own_pools=True, note=_note(failed, _errors({OURS: fast, **calls}, expected)))
    quantized = partial(torch_ext.quantize(model, [x], progress=False), x)
    makers = {
        "ONNX Runtime QDQ": partial(peers.from_onnx_int8, model, [x]),
        "ONNX Runtime QOperator": partial(peers.from_onnx_int8, model, [x], operators=True),
        "OpenVINO": partial(peers.from_onnx_int8, model, [x], peers.openvino_request),
        "torch.ao": partial(peers.torch_ao, model, [x]),
    }
    calls, failed = _working(makers, x)
    errors = _errors({OURS: quantized, **calls}, expected)
    allowed = min(LARGEST_INT8_ERROR, INT8_ERROR_OVER_PEERS * min(errors[peer] for peer in calls))
    if not errors[OURS] <= allowed:
        raise AssertionError(f"wrong result for {name} in int8: {_note(failed, errors)}")
    return Contest(calls, quantized, own_pools=True, beside={"our float32": fast}, note=_note(failed, errors))


def rows(with_inductor: bool = True) -> Iterator[Row]:
    for int8, precision in enumerate(["float32", "int8"]):
        for batch, suffix in [(1, ""), (8, ", batch 8")]:
            for kind, (names, target) in KINDS.items():
                for name in names:
                    prepare = partial(contest, name, batch, int8, with_inductor)
                    yield Row(f"network {precision} {kind}{suffix}", name, prepare, None if int8 or suffix else target)
    for name in accuracy.MODELS:
        yield Row("network float32 trained", name, partial(contest, name, 1, False, with_inductor))
