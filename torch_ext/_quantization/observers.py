"""Learns each activation's range from calibration data, in memory that does not grow with the data."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_ext._ir.engine import channel_dim

# A value's bin is the top 16 bits of its float32: any range fits, to within 1%, and no bin ever moves.
HALF = 1 << 15
_EDGES = (
    (torch.arange(HALF + 1, dtype=torch.int64) << 16).clamp(max=0x7F7FFFFF).to(torch.int32).view(torch.float32).double()
)
MOST_BINNED = 1 << 18  # values from one tensor, beside each sample's extremes
NARROWEST_RANGE = 1e-20  # anything less is a constant zero, for which any scale is exact

# The largest value is measured against the peak that three samples in four stay under, and against the magnitude that
# 99.9% of the nonzero values stay under. Beyond either multiple:
RARE = (4, 16)  # it is a signal, and no part of it is clipped
TOO_WIDE = (40, 256)  # uint8 cannot hold both it and the usual values
BROKEN = 100  # a sample whose peak is this many times that of every other is left out


@dataclass(frozen=True)
class QParams:
    scale: float = 1.0
    zero_point: int = 0
    bounds: tuple[int, ...] = ()  # the lowest and the highest value, if not all are used

    @cached_property
    def tensor(self) -> Tensor:
        """As the operators take it. A tensor, so that it is part of the `state_dict`."""
        return torch.tensor([self.scale, self.zero_point, *self.bounds], dtype=torch.float32)

    @property
    def ends(self) -> tuple[float, float]:
        lowest, highest = self.bounds or (0, 255)
        return (lowest - self.zero_point) * self.scale, (highest - self.zero_point) * self.scale

    def rounded(self, tensor: Tensor) -> Tensor:
        return (tensor.clamp(*self.ends) / self.scale).round() * self.scale


def covering(low: float, high: float) -> QParams:
    """It clips nothing between these, and holds zero exactly."""
    low, high = min(low, 0), max(high, 0)
    if high - low < NARROWEST_RANGE:
        return QParams()
    scale = float(torch.tensor((high - low) / (254 if low and high else 255)))
    return QParams(scale, min(255, math.ceil(-low / scale)))


@dataclass(frozen=True)
class Summary:
    """Of one activation. Pickles of models that were quantized in place name this class and QParams."""

    qparams: QParams = QParams()
    too_wide: bool = False
    channels: Tensor | None = None  # the least, the largest and the mean value of each
    rows: int = 0  # that those were taken over


def _bins(values: Tensor) -> Tensor:
    return torch.bincount((values.contiguous().view(torch.int32) >> 16) & 0xFFFF, minlength=2 * HALF)


def _quantile(counts: Tensor, share: float) -> float:
    """An upper bound on that share of the nonzero magnitudes."""
    running = counts[1:].double().cumsum(0)
    return float(_EDGES[2 + int(torch.searchsorted(running, share * running[-1]))])


class Statistics:
    def __init__(self) -> None:
        self.counts = torch.zeros(2 * HALF, dtype=torch.float32)  # positive magnitudes, then negative ones
        self.peaks = torch.zeros(HALF, dtype=torch.float32)  # each sample's largest magnitude
        self.largest = torch.zeros(2)  # of those
        self.channels: Any = None
        self.low = self.high = 0.0
        self.batches = self.rows = 0

    def add(self, tensor: Tensor, name: str) -> None:
        if tensor.numel() == 0:
            return
        samples = torch.atleast_2d(tensor).flatten(1)
        low, high = samples.aminmax(dim=1)
        if not (low.isfinite().all() and high.isfinite().all()):
            raise ValueError(f"a NaN or an infinity at {name}")
        step = max(1, samples.numel() // MOST_BINNED)
        while math.gcd(step, samples.numel()) > 1:  # or it would meet only some channels
            step += 1
        peaks = torch.maximum(-low, high).abs()
        self.counts += _bins(samples.flatten()[::step]) * step + _bins(torch.cat([low, high]))
        self.peaks += _bins(peaks)[:HALF]
        self.largest = torch.cat([self.largest, peaks]).topk(2).values
        self.low, self.high = min(self.low, float(low.min())), max(self.high, float(high.max()))
        self.batches += 1
        self._add_channels(torch.atleast_1d(tensor))

    def _add_channels(self, tensor: Tensor) -> None:
        rows = tensor.movedim(channel_dim(tensor), -1).reshape(-1, tensor.size(channel_dim(tensor)))
        usual = min(RARE[0] * _quantile(self.peaks, 0.75), torch.finfo(torch.float32).max)
        new = torch.stack([rows.amin(0), rows.amax(0), rows.clamp(-usual, usual).mean(0)])
        if self.channels is not None and self.channels.shape == new.shape:
            lows, highs, means = self.channels
            new = torch.stack([lows.minimum(new[0]), highs.maximum(new[1]), means.lerp(new[2], 1 / self.batches)])
        self.channels, self.rows = new, self.rows + len(rows)

    def summary(self, clips: bool) -> Summary:
        first, second = self.largest.tolist()
        peak = second if clips and self.peaks.sum() >= 4 and first > BROKEN * second > 0 else first
        usual = _quantile(self.peaks, 0.75), _quantile(self.counts[:HALF] + self.counts[HALF:], 0.999)
        is_rare, too_wide = (peak > min(a * b for a, b in zip(each, usual, strict=True)) for each in (RARE, TOO_WIDE))
        low, high = max(self.low, -peak), min(self.high, peak)
        keeps_all = is_rare or not clips or high - low < NARROWEST_RANGE
        channels = None if self.channels is None else self.channels.clamp(-peak, peak)
        chosen = covering(low, high) if keeps_all else self._least_squares(low, high)
        return Summary(chosen, too_wide, channels, self.rows)

    def _least_squares(self, low: float, high: float) -> QParams:
        """The part of this range with the least squared error, from rounding and clipping together."""
        centres = ((_EDGES[:-1] + _EDGES[1:]) / 2).index_fill(0, torch.tensor(0), 0)
        values = torch.cat([centres, -centres])
        kept = (self.counts > 0) & (values >= 1.01 * low) & (values <= 1.01 * high)
        values, counts = values[kept], self.counts[kept].double()
        shares = torch.linspace(0.3, 1, 23, dtype=torch.float64)
        lows, highs = low * shares[:, None], high * shares[:, None]

        def clipping(distances: Tensor) -> Tensor:
            return distances.clamp(min=0).square() @ counts

        rounding = ((highs.T - lows) / 255).square() / 12 * counts[values != 0].sum()
        best = int((rounding + clipping(values - highs) + clipping(lows - values)[:, None]).argmin())
        return covering(float(lows[best // len(shares)]), float(highs[best % len(shares)]))
