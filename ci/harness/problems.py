"""Problems on dense tensors, for asking a kernel record about them with no tensors at all."""

import torch

from narrowgemm import Format
from narrowgemm.backend import Epilogue, GemmProblem, Operand, QuantizeProblem, Target, View, dense_operand


def gemm_problem(
    target, a, w, m, n, k, *, a_layout="plain", w_layout="plain", out=torch.bfloat16, bias=None, **options
):
    """`a` is a format or a float dtype; `out` and `bias` are dtypes."""
    floats = isinstance(a, torch.dtype)
    a = Operand(View.dense(a, (1, m, k))) if floats else dense_operand(Format.of(a), (1, m, k), a_layout)
    w, bias = dense_operand(Format.of(w), (1, n, k), w_layout), bias and View.dense(bias, (1, n))
    epilogue = Epilogue(bias, options.pop("activation", None), options.pop("gate", None))
    return GemmProblem(Target.named(target), 1, m, n, k, a, w, View.dense(out, (1, m, n)), epilogue, **options)


def quantize_problem(target, format, rows, k, *, dtype=torch.bfloat16, layout="plain", rounding=None, static=False):
    format, shape = Format.of(format), (1, rows, k)
    out, rule = dense_operand(format, shape, layout), None if static else format.scale_rule(rounding)
    return QuantizeProblem(Target.named(target), View.dense(dtype, shape), format, out, rule, static)
