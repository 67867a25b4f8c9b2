"""Functions of Student's t distribution that torch lacks. All but the quantile are differentiable."""

import math

import numpy as np
import torch
from torch import Tensor
lazy from scipy.special import stdtrit

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_MAX_DF = 300.0  # of the quadrature; the distribution is normal to three digits beyond it
_TABLE_SIZE = 512


def compute_log_peak(df: Tensor) -> Tensor:
    """The log density at 0."""
    half = df.double() / 2
    return ((half + 0.5).lgamma() - half.lgamma() - 0.5 * (2 * math.pi * half).log()).to(df.dtype)


def compute_log_cdf(value: Tensor, df: Tensor) -> Tensor:
    """The log of the distribution function, for `df` that broadcasts against `value`.

    With t = √df cot(u), the tail beyond |value| is an integral of sin(u)^(df - 1), taken by Gauss-Legendre.
    """
    df = df.clamp(max=_MAX_DF).to(value.dtype)
    is_upper = value > 0
    angle = torch.atan2(df.sqrt().expand_as(value), value.where(is_upper, -value))
    nodes = value.new_tensor((1 + _NODES) / 2)
    log_end = angle.sin().log()
    ratios = ((df - 1)[..., None] * ((angle[..., None] * nodes).sin().log() - log_end[..., None])).exp()
    log_integral = (ratios @ value.new_tensor(_WEIGHTS / 2) * angle).log() + (df - 1) * log_end
    log_tail = log_integral + compute_log_peak(df) + 0.5 * df.log()
    return (-log_tail.exp()).log1p().where(is_upper, log_tail)


def compute_quantile(probability: Tensor, df: Tensor) -> Tensor:
    return df.new_tensor(stdtrit(df.detach().cpu().numpy(), probability.cpu().numpy()))


def compute_positive_part_mean(shift: Tensor, df: Tensor) -> Tensor:
    """E max(0, shift + T) for shifts (..., columns) and `df` (columns,), interpolated from a table."""
    fractions = torch.arange(_TABLE_SIZE + 1, device=shift.device)[:, None] / (_TABLE_SIZE + 0.1)
    grid = (2 * fractions / (1 - fractions)).expand(-1, len(df))
    density = (compute_log_peak(df) - (df + 1) / 2 * (grid.square() / df).log1p()).exp()
    table = (df + grid.square()) / (df - 1) * density - grid * compute_log_cdf(-grid, df).exp()
    # E max(0, s + T) = max(0, s) + E max(0, T - |s|), and the table holds the last term.
    is_positive = shift > 0
    distance = shift.where(is_positive, -shift)
    coordinate = (distance / (2 + distance) * (_TABLE_SIZE + 0.1)).clamp(max=_TABLE_SIZE - 1e-3)
    cell = coordinate.detach().long()
    index = cell * len(df) + torch.arange(len(df), device=shift.device)
    entries = table.flatten().to(shift.dtype)
    return shift * is_positive + entries[index].lerp(entries[index + len(df)], coordinate - cell)
