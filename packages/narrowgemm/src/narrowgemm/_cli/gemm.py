"""Run, check and time one GEMM, with the flags of Composable Kernel's tile_example_gemm_quant_basic."""

import argparse
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

import narrowgemm_reference as reference
from narrowgemm_reference import MismatchError

from .._bench.checks import check_near, values_of
from .._bench.timing import cold_copies, race
from .._dispatch.settings import use
from .._ops.explain import explain
from .._ops.gemm import gemm
from .._tensor.arrays import to_numpy
from ..backend.targets import COMPUTE_UNITS, device_target
from ..testing import expect_gemm
from .gemm_operands import MODES, PRECISIONS, Operands, make_operands, mode_of, preshuffled

_MOST_CALLS = 100_000
_CHECK_BYTES = 48  # for each output: the exact value, its bound and their temporaries, in float64


def _count(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _switch(text: str) -> bool:
    if text.lower() not in ("0", "1", "false", "true"):
        raise argparse.ArgumentTypeError(f"{text!r} is not 0, 1, false or true")
    return text.lower() in ("1", "true")


def _group_size(text: str) -> tuple[int, ...]:
    sizes = re.fullmatch(r"(?:([1-9]\d*)x([1-9]\d*)x)?([1-9]\d*)", text.lower())
    if sizes is None or int(sizes[3]) % 16:
        raise argparse.ArgumentTypeError(f"{text!r} is not MxNxK with K a multiple of 16, such as 1x1x128")
    return tuple(int(size or 1) for size in sizes.groups())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, default: object, help: str, **options: object) -> None:
        described = help if default is None else f"{help} (default: %(default)s)"
        parser.add_argument(f"-{flag}", f"--{flag}", default=default, help=described, **options)  # type: ignore[arg-type]

    for flag, default, help in (("b", 1, "batch"), ("m", 1024, "M"), ("n", 2048, "N"), ("k", 64, "K")):
        add(flag, default, help, type=_count(1))
    for name, order, shape in (("a", "R", "[M, K]"), ("b", "C", "[K, N]"), ("c", "R", "[M, N]")):
        add(f"{name}_layout", order, f"{shape} by rows or columns", type=str.upper, choices=["R", "C"])
        add(f"stride_{name}", 0, "leading dimension in elements; 0 is dense", type=_count(0), metavar="N")
    add("stride_q", 0, "leading dimension of the scales", type=_count(0), metavar="N")
    add("prec", "fp8", "the types of A, B and the scales", type=str.lower, choices=list(PRECISIONS))
    add("quant_mode", None, "default: aquant; bquant for an int4 B", type=str.lower, choices=[*MODES, "rowcolquant"])
    add("group_size", "1x1x128", "the elements under one scale", type=_group_size, metavar="MxNxK")
    for flag, default, help in (
        ("preshuffleb", 0, "repack B for the kernel beforehand"),
        ("preshufflequant", 0, "repack the group scales beforehand"),
        ("flush_cache", 1, "time on a GPU with cold inputs, by rotating copies"),
    ):
        add(flag, default, help, type=_switch, nargs="?", const=True, metavar="0|1")
    add("rotating_count", 1000, "the most copies to rotate", type=_count(1), metavar="N")
    add("split_k", 1, "only 1: the kernel chooses its own split", type=int, choices=[1])
    add("init", 0, "inputs: 0 random, 1 linear, 2 constant", type=int, choices=[0, 1, 2])
    add("v", 1, "check: 0 none, 1 numpy on the CPU, 2 torch on the GPU", type=int, choices=[0, 1, 2])
    add("e", None, "absolute tolerance (default: each element's own bound)", type=float)
    add("warmup", 10, "untimed calls", type=_count(0, _MOST_CALLS), metavar="N")
    add("repeat", 100, "timed calls", type=_count(1, _MOST_CALLS), metavar="N")
    add("timer", "gpu", "the clock; without a GPU it is the CPU's", type=str.lower, choices=["gpu", "cpu"])
    add("target", None, "an AMD one is emulated if its GPU is absent", type=str.lower, choices=list(COMPUTE_UNITS))


def _check_flags(flags: argparse.Namespace, device: str) -> None:
    if flags.e is not None and not 0 <= flags.e < math.inf:
        raise ValueError(f"-e is {flags.e}; use a finite tolerance of 0 or more")
    if flags.preshuffleb and (flags.b_layout != "C" or flags.stride_b not in (0, flags.k)):
        raise ValueError("-preshuffleb decides B's layout; leave out -b_layout and -stride_b")
    m, n, k = flags.m, flags.n, flags.k
    lines = {"a": m if flags.a_layout == "R" else k, "b": n if flags.b_layout == "C" else k, "q": 2 * (m + n) * 2}
    lines["c"] = 2 * (m if flags.c_layout == "R" else n)
    strided = sum(count * getattr(flags, f"stride_{name}") for name, count in lines.items())
    on_host = flags.v == 1 or device == "cpu"
    needed = flags.b * (strided + 16 * (m + n) * k + (_CHECK_BYTES if on_host or flags.v else 4) * m * n)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if on_host else torch.cuda.mem_get_info()[1]
    if needed > memory:
        raise ValueError(f"these sizes need about {needed / 1e9:.0f} GB, and there are {memory / 1e9:.0f} GB")


@contextmanager
def _emulating(target: str) -> Iterator[None]:
    if target == "sm90":
        raise ValueError("-target is sm90, but there is no such GPU here, and only AMD targets can be emulated")
    for module in ("narrowgemm_emulator", "triton"):
        if find_spec(module) is None:
            raise ValueError(f"-target is {target} and there is no such GPU here; emulating it needs {module}")
    from narrowgemm_emulator import Fault, emulate

    try:
        with emulate(target):
            yield
    except Fault as fault:
        raise MismatchError(str(fault)) from None


def _call(operands: Operands) -> None:
    gemm(operands.a, operands.w, out=operands.out)


def _seconds(operands: Operands, flags: argparse.Namespace) -> tuple[float, str]:
    """For one call, and a description of the clock."""
    on_gpu = operands.out.is_cuda
    copies = min(flags.rotating_count, cold_copies(operands.a.nbytes + operands.w.nbytes, flags.repeat))
    rotation = [operands] + [operands.cloned() for _ in range(copies - 1 if on_gpu and flags.flush_cache else 0)]
    calls: list[Callable[[], object]] = [partial(_call, rotation[i % len(rotation)]) for i in range(flags.repeat)]
    for _ in range(flags.warmup):
        _call(operands)
    if on_gpu and flags.timer == "gpu":
        return race({"gemm": calls}, rounds=1)["gemm"] / 1e6, f"GPU timer, {len(rotation)} copies of the inputs"
    wait: Callable[[], None] = torch.cuda.synchronize if on_gpu else lambda: None
    wait()
    start = time.perf_counter()
    for call in calls:
        call()
    wait()
    return (time.perf_counter() - start) / len(calls), "CPU timer"


def _verdict(operands: Operands, accumulator: str, flags: argparse.Namespace) -> str:
    if flags.v == 0:
        return "not checked"
    a, w, out = operands.a, operands.w, operands.out
    if flags.v == 2:
        values = (values_of(operand, torch.float64) for operand in (a, w))
        expected = reference.expect(*values, accumulator=accumulator, out_dtype=np.float16)
    else:
        expected, out = expect_gemm(a, w, accumulator=accumulator, out_dtype=out.dtype), out.cpu()
    if flags.e is not None:
        expected = replace(expected, bound=0 * expected.value + flags.e)
    share = expected.check(out if flags.v == 2 else to_numpy(out))
    if flags.e is None and flags.init == 0:
        check_near(out, torch.as_tensor(expected.value))
    checker = "numpy on the CPU" if flags.v == 1 else f"torch on the {'GPU' if operands.out.is_cuda else 'CPU'}"
    limit = "its bound" if flags.e is None else f"-e={flags.e:g}"
    return f"correct (by {checker}; the worst element uses {share:.0%} of {limit})"


def _launch(operands: Operands, flags: argparse.Namespace, where: str) -> tuple[Operands, str]:
    """The operands as the kernel got them, and its accumulator."""
    if flags.preshuffleb or flags.preshufflequant:
        operands = preshuffled(operands, flags.preshuffleb, flags.preshufflequant)
        print(
            f"layouts: A is {operands.a.layout} and B is {operands.w.layout}, as far as the kernel reads shuffled ones"
        )
    chosen = explain(operands.a, operands.w, out=operands.out)
    print(f"kernel:  {chosen.kernel}, {where}" + ("" if chosen.config is None else f"\nconfig:  {chosen.config}"))
    _call(operands)
    return operands, chosen.accumulator


def run(flags: argparse.Namespace) -> None:
    gpu = device_target(torch.device("cuda", torch.cuda.current_device())).name if torch.cuda.is_available() else None
    emulated = flags.target not in (None, gpu)
    device = "cuda" if gpu and not emulated else "cpu"
    mode = mode_of(flags)
    _check_flags(flags, device)
    operands = make_operands(flags, device)
    print(
        f"problem: {flags.b} x [{flags.m} x {flags.n} x {flags.k}], {flags.prec} {mode}, layouts "
        f"{flags.a_layout}{flags.b_layout}{flags.c_layout}: {operands.a.format} x {operands.w.format} to fp16"
    )
    try:
        if emulated:
            with _emulating(flags.target), use(flags.target):
                operands, accumulator = _launch(operands, flags, f"emulated {flags.target}")
        else:
            where = f"on {torch.cuda.get_device_name()}" if gpu else "on the CPU, which says nothing about the kernels"
            operands, accumulator = _launch(operands, flags, where)
            seconds, clock = _seconds(operands, flags)
            tflops, gigabytes = 2e-12 * flags.b * flags.m * flags.n * flags.k, operands.nbytes / 1e9
            rates = f"{tflops / seconds:.4g} TFLOPS, {gigabytes / seconds:.4g} GB/s"
            print(f"time:    {1e3 * seconds:.4g} ms, {rates} ({clock})")
        print(f"verdict: {_verdict(operands, accumulator, flags)}")
    except MismatchError:
        print("verdict: fail")
        raise
