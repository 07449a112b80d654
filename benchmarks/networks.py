import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch

import torch_ext
from benchmarks import accuracy, models, peers
from benchmarks.timing import Contest, Row, check_close

# The float32 and int8 targets.
LISTED = {
    "resnet18": (1.5, 1.1),
    "vgg11_bn_features": (2.0, 1.1),
    "resnet50": (1.2, 1.1),
    "mobilenet_v2": (1.1, 1.1),
    **dict.fromkeys(["mobilenet_v3_large", "inception_v3", "resnext50_32x4d", "convnext_tiny"], (1.1, 1.0)),
    "unet": (1.8, None),
}
OTHERS = [
    "alexnet",
    "densenet121",
    "efficientnet_b0",
    "googlenet",
    "mnasnet1_0",
    "regnet_y_400mf",
    "shufflenet_v2_x1_0",
    "squeezenet1_1",
]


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
    model, size = models.build(name), models.input_size(name)
    return model, torch.randn(batch, 3, size, size)


def contest(name: str, batch: int, int8: bool, with_inductor: bool) -> Contest:
    model, x = _model_and_input(name, batch)
    fast = torch_ext.optimize(model, (x,))
    check_close(fast(x), model(x), 1e-3)
    if not int8:
        makers = {
            "eager": lambda: model,
            "TorchScript": partial(peers.torchscript, model, x),
            "ONNX Runtime": partial(peers.onnx_runtime, model, x),
        }
        calls, note = _working(makers | ({"Inductor": partial(peers.inductor, model, x)} if with_inductor else {}), x)
        return Contest(calls, partial(fast, x), own_pools=True, note=note)
    quantized = torch_ext.quantize(model, [x], progress=False)
    # Random weights amplify rounding; benchmarks.accuracy measures it on trained ones.
    check_close(quantized(x), model(x), 1.0)
    makers = {
        "ONNX Runtime QDQ": partial(peers.onnx_runtime_int8, model, [x]),
        "ONNX Runtime QOperator": partial(peers.onnx_runtime_int8, model, [x], operators=True),
        "torch.ao": partial(peers.torch_ao, model, [x]),
    }
    calls, note = _working(makers, x)
    return Contest(calls, partial(quantized, x), own_pools=True, beside={"our float32": partial(fast, x)}, note=note)


def rows(with_inductor: bool = True) -> Iterator[Row]:
    for int8, kind in enumerate(["float32", "int8"]):
        for name, targets in LISTED.items():
            yield Row(
                f"network {kind} {name}", "batch 1", partial(contest, name, 1, int8, with_inductor), targets[int8]
            )
        for name in OTHERS:
            yield Row(
                f"network {kind} others", name, partial(contest, name, 1, int8, with_inductor), 1.1 if int8 else 1.25
            )
        for name in [] if int8 else accuracy.MODELS:
            yield Row(f"network {kind} trained {name}", "batch 1", partial(contest, name, 1, int8, with_inductor))
        for name in LISTED:
            yield Row(f"network {kind} batch 8", name, partial(contest, name, 8, int8, with_inductor))
