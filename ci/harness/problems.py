"""Problems on dense tensors, for asking a kernel record about them with no tensors at all."""

import torch

from narrowgemm import Format
from narrowgemm.backend import (
    CombineProblem,
    Epilogue,
    GemmProblem,
    Operand,
    Prologue,
    QuantizeProblem,
    RouteProblem,
    Slots,
    Target,
    TileScheduler,
    View,
    dense_operand,
)

SCHEDULES = ("dense", "offsets", "counts", "sorted", "gather", "slots")


def _vector(length):
    return View.dense(torch.int32, (length,), ())


def _scheduler(schedule, experts, m, top_k):
    rows = {"typical_rows": m if schedule == "counts" else -(-m // experts)}
    return {
        "dense": TileScheduler(),
        "offsets": TileScheduler(offsets=_vector(experts), zero_rest=True, **rows),
        "counts": TileScheduler(counts=_vector(experts), **rows),
        "sorted": TileScheduler(offsets=_vector(experts), **rows),
        "gather": TileScheduler(offsets=_vector(experts), gather=_vector(m), **rows),
        "slots": TileScheduler(slots=Slots(_vector(m), None, top_k), **rows),
    }[schedule]


def gemm_problem(
    target,
    a,
    w,
    m,
    n,
    k,
    *,
    a_layout="plain",
    w_layout="plain",
    out=torch.bfloat16,
    bias=None,
    schedule="dense",
    experts=1,
    top_k=1,
    **options,
):
    """`a` is a format or a float dtype; `out` and `bias` are dtypes. `m` counts the output's rows.

    "offsets" and "counts" are the schedules of those arguments of `gemm`. `moe` uses "gather" and then "sorted", or
    for a few tokens "slots".
    """
    scheduler = _scheduler(schedule, experts, m, top_k)
    batch, rows = 1 if scheduler.grouped else experts, m // top_k if schedule in ("gather", "slots") else m
    shape = (batch, rows, k)
    a = Operand(View.dense(a, shape)) if isinstance(a, torch.dtype) else dense_operand(Format.of(a), shape, a_layout)
    w, bias = dense_operand(Format.of(w), (experts, n, k), w_layout), bias and View.dense(bias, (experts, n))
    epilogue = Epilogue(bias, options.pop("activation", None), options.pop("gate", None))
    out = View.dense(out, (batch, m, n // 2 if epilogue.gate else n))
    return GemmProblem(Target.named(target), experts, m, n, k, a, w, out, epilogue, scheduler, **options)


def quantize_problem(
    target, format, rows, k, *, dtype=torch.bfloat16, layout="plain", rounding=None, static=False, **steps
):
    """`steps` are the fields of a `Prologue`, with True for each tensor."""
    format, shape = Format.of(format), (1, rows, k)
    out, rule = dense_operand(format, shape, layout), None if static else format.scale_rule(rounding)
    x = View.dense(dtype, (1, rows, 2 * k if steps.get("gate") else k))
    views = {name: x if name == "residual" else View(dtype, shape, (0, 0, 1)) for name in steps if steps[name] is True}
    return QuantizeProblem(Target.named(target), x, format, out, rule, static, Prologue(**steps | views))


def route_problem(target, tokens, top_k, experts):
    return RouteProblem(Target.named(target), Slots(_vector(tokens * top_k), None, top_k), experts)


def combine_problem(target, tokens, top_k, experts, hidden, *, sorted=True):
    y, out = (View.dense(torch.bfloat16, (rows, hidden), ()) for rows in (tokens * top_k, tokens))
    weights, slots = View.dense(torch.float32, (tokens, top_k), ()), Slots(_vector(tokens * top_k), None, top_k)
    return CombineProblem(Target.named(target), y, weights, out, slots, experts, sorted)
