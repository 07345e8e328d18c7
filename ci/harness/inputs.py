"""Quantizer inputs that reach every rounding decision."""

import numpy as np
import torch

from narrowgemm_formats import ELEMENTS


def every_16_bit_value(dtype, k):
    """All 65536 patterns in rows of `k`: in order, so that neighbours share a scale, then shuffled."""
    patterns = torch.arange(1 << 16).to(torch.int16).view(dtype)
    finite = patterns[patterns.isfinite()]
    values = torch.cat([patterns, finite[torch.randperm(len(finite))]])
    return torch.nn.functional.pad(values, (0, -len(values) % k)).view(-1, k)


def ties(element):
    """Every midpoint of two codes with its float32 neighbours, in both signs."""
    values = ELEMENTS[element].values
    grid = np.unique(np.abs(values[np.abs(values) <= ELEMENTS[element].largest]))
    middles = (grid[1:] + grid[:-1]) / 2
    near = np.concatenate([middles, np.nextafter(middles, np.float32(0)), np.nextafter(middles, np.float32(np.inf))])
    return torch.from_numpy(np.concatenate([near, -near]))


def tie_rows(element, k):
    """Ties with the largest element in every 16, under powers of two and under scales that are not."""
    near = ties(element)
    body = near.repeat(-(-15 * k // len(near)))[: max(15 * k, len(near) + -len(near) % (15 * k // 16))]
    body = torch.nn.functional.pad(body, (0, -len(body) % (15 * k // 16))).view(-1, 15)
    rows = torch.cat([torch.full((len(body), 1), float(ELEMENTS[element].largest)), body], 1).view(-1, k)
    factors = torch.cat([torch.exp2(torch.tensor([0.0, -120, -70, 100])), torch.exp2(200 * torch.rand(4) - 100)])
    return (factors[:, None, None] * rows).view(-1, k)


def special_rows(k):
    """Zero, negative zero, NaN, infinite, subnormal and huge groups among ordinary ones."""
    x = torch.randn(10, k)
    x[0], x[1], x[2, :128] = 0.0, -0.0, 0.0
    x[3, 5], x[4, k - 1], x[5, 40] = float("nan"), float("inf"), float("-inf")
    x[6] *= 2.0**-140
    x[7] = x[7].clamp(-1, 1) * torch.finfo(torch.float32).max
    x[8] *= 2.0**-122
    x[9, 1::2] *= -(2.0**-140)
    return x
