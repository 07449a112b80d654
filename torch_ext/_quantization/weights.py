"""Rounds weights to int8, and moves the range of outlier channels into them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ext._quantization.layers import Layer
from torch_ext._quantization.observers import QParams, Summary, covering

FEWEST_ROWS = 100  # that show what a channel is like
GRID_TOLERANCE = 1e-3  # of a step; folding a batch norm leaves about 1e-5
GLANCED_WEIGHTS = 48  # of each output, which nearly always show its grid


@dataclass(frozen=True)
class Int8Weights:
    integers: Tensor
    scale: Tensor  # for each output
    bias: Tensor

    @property
    def floats(self) -> Tensor:
        return self.integers * self.scale.view(-1, *[1] * (self.integers.dim() - 1))


@dataclass(frozen=True)
class Smoothing:
    """An input becomes input * scale + shift, channel by channel, before it is rounded."""

    scale: Tensor
    shift: Tensor
    qparams: QParams


def smoothing(summary: Summary, readers: list[Layer]) -> Smoothing:
    """Channels that stand out are centred and shrunk, the more so the smaller their weights are. None is stretched."""
    if summary.channels is None or summary.rows < FEWEST_ROWS:
        return Smoothing(torch.ones(readers[0].weight.size(1)), torch.zeros(readers[0].weight.size(1)), summary.qparams)
    lows, highs, _ = summary.channels
    usual = torch.maximum(-lows, highs).median().clamp(min=1e-20)
    middles = (lows + highs) / 2
    centres = torch.where(middles.abs() > usual, middles, 0)
    spread = (torch.maximum(centres - lows, highs - centres) / usual).clamp(1, 1e6)
    weights = torch.cat([layer.weight.flatten(1) for layer in readers]).abs().amax(0)
    scale = 1 / (spread * weights.median() / weights).nan_to_num(1).sqrt().clamp(min=1).minimum(spread)
    ends = (torch.stack([lows, highs]) - centres) * scale
    return Smoothing(scale, -centres * scale, covering(float(ends.min()), float(ends.max())))


def _bias(layer: Layer) -> Tensor:
    return torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias


def rounded(layer: Layer, means: Tensor | None, smoothed: Smoothing | None) -> Int8Weights:
    """Symmetric for each output, over -127...127. The bias cancels the mean effect of the rounding."""
    weight, bias = layer.weight, _bias(layer)
    means = torch.zeros(layer.groups * weight.size(1)) if means is None or layer.is_transposed else means
    if smoothed is not None:
        weight = weight / smoothed.scale.view(-1, *[1] * (weight.dim() - 2))
        bias, means = bias - weight.flatten(1) @ smoothed.shift, means * smoothed.scale + smoothed.shift
    scale = weight.flatten(1).abs().amax(1) / 127
    scale = torch.where(scale > 1e-30, scale, 1.0)
    integers = (weight / scale.view(-1, *[1] * (weight.dim() - 1))).round().to(torch.int8)
    lost = weight - Int8Weights(integers, scale, bias).floats
    lost = lost.reshape(layer.groups, len(weight) // layer.groups, weight.size(1), -1).sum(3)
    return Int8Weights(integers, scale, bias + (lost * means.view(layer.groups, 1, -1)).sum(2).flatten())


def _coarsest_grids(shares: Tensor) -> Tensor:
    """For each row, the least count up to 128 that makes whole numbers of it, or else 0."""
    counts = torch.zeros(len(shares))
    for count in range(128, 0, -1):
        counts[_misfit(shares * count) < GRID_TOLERANCE] = count
    return counts


def _misfit(values: Tensor) -> Tensor:
    return (values - values.round()).abs().amax(1)


def recovered(layer: Layer) -> Int8Weights | None:
    """The integers and scales that fake quantization made these weights of, if it did."""
    rows = layer.weight.flatten(1)
    peaks = rows.gather(1, rows.abs().argmax(1, keepdim=True))
    shares = rows / torch.where(peaks == 0, 1, peaks)
    counts = _coarsest_grids(shares[:, :GLANCED_WEIGHTS])
    if counts.all() and (finer := _misfit(shares * counts[:, None]) >= GRID_TOLERANCE).any():
        counts[finer] = _coarsest_grids(shares[finer])
    # Only -128 is a byte. A batch norm's negative scale makes it the largest weight.
    scale = torch.where(peaks[:, 0] == 0, 1, torch.where(counts == 128, -peaks[:, 0], peaks[:, 0].abs()) / counts)
    integers = (rows / scale[:, None]).round()
    if not counts.all() or integers.max() > 127:
        return None
    return Int8Weights(integers.to(torch.int8).view(layer.weight.shape), scale, _bias(layer).clone())
