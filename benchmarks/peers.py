"""Other ways to run a whole network. Each takes a model and an example, and gives a function of one tensor."""

import copy
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn

Runner = Callable[[Tensor], Tensor]


def export_onnx(model: nn.Module, x: Tensor, path: Path) -> None:
    with mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False):  # ONNX has no such operator
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False, opset_version=20)


def onnx_session(path: Path) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def openvino_request(path: Path, precision: str = "f32") -> Runner:
    import openvino  # `make bench` installs it

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_PRECISION_HINT": precision,  # left alone, it picks bfloat16 where the CPU has it
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda x: torch.from_numpy(request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0])


def openvino_bfloat16(path: Path) -> Runner:
    if not torch.cpu._is_avx512_bf16_supported():
        raise NotImplementedError("this CPU has no bfloat16")
    return openvino_request(path, "bf16")


def from_onnx(model: nn.Module, x: Tensor, load: Callable[[Path], Runner] = onnx_session) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, x, Path(folder, "model.onnx"))
        return load(Path(folder, "model.onnx"))


def from_onnx_int8(
    model: nn.Module, batches: Iterable[Tensor], load: Callable[[Path], Runner] = onnx_session, operators: bool = False
) -> Runner:
    """ONNX Runtime's static quantization to uint8, with per-channel int8 weights, as QDQ pairs or as operators."""
    batches = list(batches)
    feeds = iter([{"x": batch.numpy()} for batch in batches])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        plain, prepared, quantized = (Path(folder, f"{name}.onnx") for name in ("plain", "prepared", "int8"))
        export_onnx(model, batches[0], plain)
        quantization.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
        form = quantization.QuantFormat.QOperator if operators else quantization.QuantFormat.QDQ
        types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
        quantization.quantize_static(prepared, quantized, Reader(), form, per_channel=True, **types)
        return load(quantized)


def torchscript(model: nn.Module, x: Tensor) -> Runner:
    return torch.jit.optimize_for_inference(torch.jit.trace(copy.deepcopy(model), (x,)))


def inductor(model: nn.Module, x: Tensor) -> Runner:
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=True):
        compiled = torch.compile(copy.deepcopy(model), dynamic=False)
        compiled(x)
    return compiled


def torch_ao(model: nn.Module, batches: list[Tensor]) -> Runner:
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    torch.backends.quantized.engine = "x86"
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping("x86"), (batches[0],))
    for batch in batches:
        prepared(batch)
    return quantize_fx.convert_fx(prepared)
