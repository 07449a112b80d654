"""Speed against error for each precision, on trained networks and real data: `python -m benchmarks.precisions`."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

import torch_ext
from benchmarks import peers, pretrained, report
from benchmarks.timing import OURS, machine, medians, set_up

OUTPUT = report.RESULTS / "precisions"
COLOURS = {OURS: "#d9822b", "ONNX Runtime": "#2b7bba", "OpenVINO": "#5b9e4d"}
MARKERS = {"float32": "o", "int16": "D", "bfloat16": "s", "int8": "^", "int8, no data": "v"}


def measure(name: str) -> list[dict[str, Any]]:
    """At batch 1. Errors are relative, in the 2-norm, against PyTorch's float32."""
    model = pretrained.model(name)
    calibration, test = (each.split(1) for each in pretrained.samples(name))
    x = test[0]
    runners = {
        (OURS, "float32"): torch_ext.optimize(model, (x,)),
        (OURS, "int16"): torch_ext.optimize(model, (x,), precision="int16"),
        (OURS, "int8"): torch_ext.quantize(model, calibration, progress=False),
        (OURS, "int8, no data"): torch_ext.optimize(model, (x,), precision="int8"),
        ("ONNX Runtime", "float32"): peers.from_onnx(model, x),
        ("ONNX Runtime", "int8"): peers.from_onnx_int8(model, calibration),
        ("OpenVINO", "float32"): peers.from_onnx(model, x, peers.openvino_request),
        ("OpenVINO", "int8"): peers.from_onnx_int8(model, calibration, peers.openvino_request),
    }
    if torch.cpu._is_avx512_bf16_supported():
        runners["OpenVINO", "bfloat16"] = peers.from_onnx(model, x, peers.openvino_bfloat16)
    expected = torch.cat([model(each) for each in test])
    calls: Any = {key: partial(runner, x) for key, runner in runners.items()} | {"eager": partial(model, x)}
    times: Any = medians(calls, 5, rest=True)
    rows = []
    for (engine, precision), runner in runners.items():
        error = (torch.cat([runner(each).clone() for each in test]) - expected).norm() / expected.norm()
        seconds = times[engine, precision]
        row = {"network": name, "engine": engine, "precision": precision, "seconds": seconds}
        rows.append(row | {"speed": times["eager"] / seconds, "error": float(error)})
    return rows


def chart(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    names = list(dict.fromkeys(row["network"] for row in rows))
    figure = Figure(figsize=(2.1 * len(names), 3.4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), sharex=True, squeeze=False)[0], strict=True):
        for row in (row for row in rows if row["network"] == name):
            axes.plot(row["error"], row["speed"], MARKERS[row["precision"]], color=COLOURS[row["engine"]])
        axes.margins(y=0.15)
        axes.set(title=name.split("/")[-1].split(".")[0], xscale="log", xlim=(1e-7, 3), ylim=0, xlabel="error")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("speed over eager PyTorch")
    keys = [Line2D([], [], color=colour, linewidth=5, label=engine) for engine, colour in COLOURS.items()]
    keys += [Line2D([], [], color="gray", marker=mark, linewidth=0, label=each) for each, mark in MARKERS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=100)


def main() -> None:
    set_up()
    rows = []
    for name in pretrained.INT16_BOUNDS:
        for row in measure(name):
            rows.append(row)
            label = f"{name:<22} {row['engine']:<13} {row['precision']:<13}"
            print(f"{label} {row['seconds'] * 1e3:7.1f} ms {row['speed']:5.2f}x  error {row['error']:.1e}", flush=True)
    report.save(OUTPUT, rows=rows)
    chart(rows, machine(), OUTPUT.with_suffix(".png"))


if __name__ == "__main__":
    main()
