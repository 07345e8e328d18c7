"""The reference's check of a product, in torch's float64, so that it can run on a GPU at sizes too large for numpy."""

import torch

from narrowgemm_reference import ACCUMULATORS, MismatchError

from .._ops.dequantize import dequantize
from .._tensor.qtensor import QTensor

_ROWS_AT_ONCE = 4096


def check_on_device(
    y: torch.Tensor,
    a: QTensor | torch.Tensor,
    w: QTensor,
    accumulator: str,
    *,
    bias: torch.Tensor | None = None,
    tolerance: float | None = None,
) -> float:
    """The greatest share of its bound, or of an absolute `tolerance`, that any element uses. Results are finite."""
    values = dequantize(a, torch.float64) if isinstance(a, QTensor) else a
    weight, info, worst = dequantize(w, torch.float64).mT, torch.finfo(y.dtype), 0.0
    for rows, actual in zip(values.split(_ROWS_AT_ONCE, -2), y.split(_ROWS_AT_ONCE, -2), strict=True):
        exact = rows.double() @ weight + (0 if bias is None else bias.double())
        error = ACCUMULATORS[accumulator] * (rows.double().abs() @ weight.abs())
        error += 0 if bias is None else 2.0**-24 * exact.abs()
        bound = error + info.eps / 2 * (exact.abs() + error).clamp(min=info.tiny)
        share = torch.where(actual == exact, 0, (actual - exact).abs() / (bound if tolerance is None else tolerance))
        wrong = ~(share <= 1)
        if wrong.any():
            raise MismatchError(
                f"at least {int(wrong.sum())} of {y.numel()} elements are out of bounds; "
                f"one is {float(actual[wrong][0]):.9g} and should be {float(exact[wrong][0]):.9g}"
            )
        worst = max(worst, float(share.max()))
    return worst
