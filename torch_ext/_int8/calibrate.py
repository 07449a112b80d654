"""Learns each activation's range from calibration data, in memory that does not grow with the data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext._capture.capture import Capture
from torch_ext._passes import nodes
from torch_ext._runtime.interface import filled

# A value's bin is the top 16 bits of its float32: any range fits, to within 1%, and no bin ever moves.
HALF = 1 << 15
_EDGES = (
    (torch.arange(HALF + 1, dtype=torch.int64) << 16).clamp(max=0x7F7FFFFF).to(torch.int32).view(torch.float32).double()
)
MOST_SAMPLES = 1 << 18  # values binned from one tensor, beside each sample's extremes

# Values are outliers, and are left out of the range, beyond these multiples of:
BEYOND_MOST_VALUES = 32  # the magnitude that 99.9% of the nonzero values stay under
BEYOND_MOST_SAMPLES = 4  # the peak that three samples in four stay under
NARROWEST_RANGE = 1e-20  # anything less is a constant zero, for which any scale is exact


@dataclass(frozen=True)
class Quantization:
    scale: float
    zero_point: int

    @cached_property
    def range(self) -> Tensor:
        """As the operators take it. A tensor, so that it is part of the `state_dict`."""
        return torch.tensor([self.scale, self.zero_point], dtype=torch.float32)

    def rounded(self, tensor: Tensor) -> Tensor:
        return ((tensor / self.scale).round().clamp(-self.zero_point, 255 - self.zero_point)) * self.scale


def _bins(values: Tensor) -> Tensor:
    return torch.bincount((values.contiguous().view(torch.int32) >> 16) & 0xFFFF, minlength=2 * HALF)


def _quantile(counts: Tensor, share: float) -> float:
    """An upper bound on that share of the nonzero magnitudes."""
    running = counts[1:].cumsum(0)
    return float(_EDGES[2 + int(torch.searchsorted(running, share * running[-1]))])


class Statistics:
    def __init__(self) -> None:
        self.counts = torch.zeros(2 * HALF, dtype=torch.float32)  # positive magnitudes, then negative ones
        self.peaks = torch.zeros(HALF, dtype=torch.float32)  # each sample's largest magnitude
        self.channel_means: Any = 0
        self.batches = 0

    def add(self, tensor: Tensor, name: str) -> None:
        if tensor.numel() == 0:
            return
        samples = torch.atleast_2d(tensor).flatten(1)
        low, high = samples.aminmax(dim=1)
        if not (low.isfinite().all() and high.isfinite().all()):
            raise ValueError(f"quantize: calibration batch {self.batches} gives a NaN or an infinity at {name}")
        step = max(1, samples.numel() // MOST_SAMPLES) | 1
        self.counts += _bins(samples.flatten()[::step]) * step + _bins(torch.cat([low, high]))
        self.peaks += _bins(torch.maximum(-low, high).abs())[:HALF]
        self.batches += 1
        channel = 1 if tensor.dim() == 4 else tensor.dim() - 1
        others = [dim for dim in range(tensor.dim()) if dim != channel]
        limit = self._outlier_limit()
        means = tensor.clamp(-limit, limit).mean(others) if others else tensor
        same_size = getattr(self.channel_means, "shape", means.shape) == means.shape
        self.channel_means = self.channel_means + (means - self.channel_means) / self.batches if same_size else means

    def _outlier_limit(self) -> float:
        magnitudes = (self.counts[:HALF] + self.counts[HALF:]).double()
        limit = min(
            BEYOND_MOST_VALUES * _quantile(magnitudes, 0.999),
            BEYOND_MOST_SAMPLES * _quantile(self.peaks.double(), 0.75),
        )
        return min(limit, torch.finfo(torch.float32).max)

    def quantization(self) -> Quantization:
        """The range with the least squared error, from rounding and clipping together, once outliers are gone."""
        centres = ((_EDGES[:-1] + _EDGES[1:]) / 2).index_fill(0, torch.tensor(0), 0)
        kept = (self.counts > 0) & (centres.repeat(2) <= self._outlier_limit())
        values, counts = torch.cat([centres, -centres])[kept], self.counts[kept].double()
        if not kept.any() or values.abs().max() < NARROWEST_RANGE:
            return Quantization(1.0, 0)
        shares = torch.linspace(0.3, 1.004, 23, dtype=torch.float64)
        lows, highs = torch.cartesian_prod(values.min().clamp(max=0) * shares, values.max().clamp(min=0) * shares).T

        def clipping(distances: Tensor) -> Tensor:
            return distances.clamp(min=0).square() @ counts

        rounding = ((highs - lows) / 255).square() / 12 * counts[values != 0].sum()
        best = (rounding + clipping(values - highs[:, None]) + clipping(lows[:, None] - values)).argmin()
        scale = float(((highs[best] - lows[best]) / 255).float())
        return Quantization(scale, min(255, round(float(-lows[best]) / scale)))


class Calibrator(torch.nn.Module):
    """Stands in for a part's graph, and gathers the statistics of the nodes in `watched`."""

    def __init__(self, part: Capture, watched: set[fx.Node]) -> None:
        super().__init__()
        self.part = part
        self.statistics = {node: Statistics() for node in watched}
        self.first_inputs: list[Tensor] = []

    def forward(self, *inputs: Tensor) -> Any:
        def visit(node: fx.Node, values: dict[fx.Node, Any]) -> None:
            if node in self.statistics:
                self.statistics[node].add(values[node], repr(node.meta["layer"] or node.name))

        self.first_inputs = self.first_inputs or [tensor.clone() for tensor in inputs]
        return filled(self.part.interface.outputs, nodes.evaluate(self.part.graph, inputs, visit))
