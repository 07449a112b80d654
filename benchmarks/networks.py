import copy
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import torch

import torch_ext
from benchmarks import models, peers, pretrained
from benchmarks.timing import OURS, Contest, Row, check_close

# Each kind with its networks, and its targets over the peers in float32 and int16.
KINDS = {
    "3x3 layers": (["resnet18", "vgg11_bn_features", "inception_v3"], 1.6, 1.45),
    "1x1 layers": (["resnet50", "resnext50_32x4d", "convnext_tiny"], 1.25, 1.15),
    "mobile": (
        ["mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small", "mnasnet1_0", "shufflenet_v2_x1_0"],
        1.2,
        1.3,
    ),
    "dense prediction": (
        ["unet", "yolo11n", "deeplabv3_mobilenet", "unet_3d", "vae_decoder", "upscaler", "vocoder", "crnn"],
        1.9,
        1.45,
    ),
    "attention": (["dinov2_small", "vit_b_16", "whisper_encoder", "minilm", "swin_t"], 1.15, 1.1),
    "others": (
        ["alexnet", "densenet121", "efficientnet_b0", "googlenet", "regnet_y_400mf", "squeezenet1_1"],
        None,
        None,
    ),
}
# Random weights amplify rounding, so int8 is held to what the peers reach. benchmarks.accuracy uses trained ones.
INT8_ERROR_OVER_PEERS = 1.5
LARGEST_INT8_ERROR = 0.5  # an output of zeros has 1
LARGEST_INT16_ERROR = 1e-2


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


@lru_cache(maxsize=1)
def _model_and_input(name: str, batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    if name in pretrained.CLASSIFIERS:  # trained layers leave more zeros than random ones
        return pretrained.model(name), pretrained.samples(name)[1][:batch].clone()
    return models.build(name), models.example(name, batch)


@lru_cache(maxsize=2)
def _optimized(name: str, batch: int, precision: str) -> Callable[[], torch.Tensor]:
    model, x = _model_and_input(name, batch)
    model(x)
    optimized = torch_ext.optimize(model, (x,), precision=precision)
    if not optimized.report.startswith("The model runs as one graph"):  # it keeps state, and in place is one graph
        optimized = torch_ext.optimize(copy.deepcopy(model), (x,), inplace=True, precision=precision)
    return partial(optimized, x)


def _errors(calls: dict[str, Callable[[], torch.Tensor]], expected: torch.Tensor) -> dict[str, float]:
    return {name: float((call() - expected).norm() / expected.norm()) for name, call in calls.items()}


def _note(failed: str, errors: dict[str, float]) -> str:
    return "; ".join(
        filter(None, [failed, "errors " + ", ".join(f"{name} {each:.1e}" for name, each in errors.items())])
    )


def contest(name: str, batch: int, precision: str, with_inductor: bool) -> Contest:
    model, x = _model_and_input(name, batch)
    expected, fast = model(x), _optimized(name, batch, "float32")
    check_close(fast(), expected, 1e-3)
    if precision == "int8":
        return _int8_contest(name, model, x, fast)
    makers = {
        "ONNX Runtime": partial(peers.from_onnx, model, x),
        "OpenVINO": partial(peers.from_onnx, model, x, peers.openvino_request),
    }
    if precision == "int16":
        makers["OpenVINO bfloat16"] = partial(peers.from_onnx, model, x, peers.openvino_bfloat16)
    else:
        makers |= {"eager": lambda: model, "TorchScript": partial(peers.torchscript, model, x)}
        makers |= {"Inductor": partial(peers.inductor, model, x)} if with_inductor else {}
    (calls, failed), ours = _working(makers, x), _optimized(name, batch, precision)
    errors = _errors({OURS: ours, **calls}, expected)
    if not errors[OURS] <= LARGEST_INT16_ERROR:
        raise AssertionError(f"wrong result for {name} in {precision}: {_note(failed, errors)}")
    beside = {} if ours is fast else {"our float32": fast}
    return Contest(calls, ours, own_pools=True, beside=beside, note=_note(failed, errors))


def _int8_contest(name: str, model: torch.nn.Module, x: torch.Tensor, fast: Callable[[], torch.Tensor]) -> Contest:
    quantized = partial(torch_ext.quantize(model, [x], progress=False), x)
    makers = {
        "ONNX Runtime QDQ": partial(peers.from_onnx_int8, model, [x]),
        "ONNX Runtime QOperator": partial(peers.from_onnx_int8, model, [x], operators=True),
        "OpenVINO": partial(peers.from_onnx_int8, model, [x], peers.openvino_request),
        "torch.ao": partial(peers.torch_ao, model, [x]),
    }
    calls, failed = _working(makers, x)
    errors = _errors({OURS: quantized, **calls}, model(x))
    allowed = min(LARGEST_INT8_ERROR, INT8_ERROR_OVER_PEERS * min(errors[peer] for peer in calls))
    if not errors[OURS] <= allowed:
        raise AssertionError(f"wrong result for {name} in int8: {_note(failed, errors)}")
    return Contest(calls, quantized, own_pools=True, beside={"our float32": fast}, note=_note(failed, errors))


def rows(with_inductor: bool = True) -> Iterator[Row]:
    for batch, suffix in [(1, ""), (8, ", batch 8")]:
        for kind, (names, *targets) in KINDS.items():
            for name in names:
                for precision, target in zip(["float32", "int16", "int8"], [*targets, None], strict=True):
                    prepare = partial(contest, name, batch, precision, with_inductor)
                    yield Row(f"network {precision} {kind}{suffix}", name, prepare, None if suffix else target)
    for name in pretrained.CLASSIFIERS:
        yield Row("network float32 trained", name, partial(contest, name, 1, "float32", with_inductor))
