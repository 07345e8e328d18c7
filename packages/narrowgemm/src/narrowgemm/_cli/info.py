"""Show the GPUs, the compilers, the back ends, and why any is unavailable."""

import argparse
import platform
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from narrowgemm_formats import FORMATS

from .._dispatch.select import offers
from .._dispatch.settings import BACKENDS, Settings
from ..backend import GemmProblem, Operand, QuantizeProblem, Remediable, View, dense_operand, kernels
from ..backend.targets import COMPUTE_UNITS, Target, device_target

_SHAPE = (1, 256, 1024)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _versions() -> dict[str, str]:
    names = ("narrowgemm-all", "narrowgemm")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _imported(name: str) -> str:
    """Asks the module, since its distribution may have another name, as triton-rocm does, or be shadowed."""
    try:
        module = import_module(name)
    except ImportError as error:
        return f"{name}: cannot be imported ({error})"
    return f"{name} {module.__version__}, from {Path(module.__path__[0]).parent}"


def _typical_problems(gpu: Target) -> list[GemmProblem | QuantizeProblem]:
    operands = {name: dense_operand(FORMATS[name], _SHAPE) for name in FORMATS}
    x, out = View.dense(torch.bfloat16, _SHAPE), View.dense(torch.bfloat16, (1, _SHAPE[1], _SHAPE[1]))
    sizes = (1, _SHAPE[1], *_SHAPE[1:])
    inputs = [*operands.values(), Operand(x)]
    return [
        *(GemmProblem(gpu, *sizes, a, w, out) for a in inputs for w in operands.values()),
        *(QuantizeProblem(gpu, x, f, operands[f.name], f.scale_rule(None)) for f in FORMATS.values()),
    ]


def _states(target: Target) -> dict[str, str]:
    """For each GPU back end, the kernels that accept some ordinary problem, and what keeps any other from it."""
    backend_of = {kernel.name: kernel.backend for kernel in kernels()}
    accepting, remedies = set[str](), dict[str, str]()
    for problem in _typical_problems(target):
        for kernel, reason, _ in offers(problem, Settings(), by_rank=True):
            if reason is None:
                accepting.add(kernel.name)
            elif isinstance(reason, Remediable):
                remedies[kernel.backend] = reason
    states = {}
    for backend in dict.fromkeys([*BACKENDS, *backend_of.values()]):
        names = ", ".join(sorted(name for name in accepting if backend_of[name] == backend))
        if backend not in backend_of.values():
            states[backend] = f"unavailable: the package narrowgemm-{backend} is not installed"
        elif names:
            states[backend] = f"{names}; others are unavailable: {remedies[backend]}" if backend in remedies else names
        else:
            states[backend] = f"unavailable: {remedies.get(backend, f'it has no kernels for {target}')}"
    return {backend: state for backend, state in states.items() if backend != "reference"}


def _how_it_runs(target: Target) -> str:
    if target.present:
        return "on the GPU" + ", of the first stepping" * target.first_stepping
    if not str(target).startswith("gfx"):
        return "no such GPU, so its kernels cannot run here"
    if not find_spec("narrowgemm_emulator"):
        return "no such GPU, and narrowgemm-emulator is not installed"
    return f"no such GPU; {'emulated' if find_spec('triton') or find_spec('flydsl') else 'emulating it needs Triton'}"


def run(arguments: argparse.Namespace) -> None:
    versions = _versions()
    print(
        ", ".join(f"{name} {version}" for name, version in (versions | {"Python": platform.python_version()}).items())
    )
    print(*map(_imported, ("torch", "triton", "flydsl")), sep="\n")
    if {"narrowgemm-all", "narrowgemm"} <= versions.keys():
        print("Both narrowgemm-all and the separate packages are installed. They hold the same files: keep one.")
    gpus = [device_target(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    for index, gpu in enumerate(gpus):
        device = torch.cuda.get_device_properties(index)
        size = f"{gpu.compute_units} {'CUs' if torch.version.hip else 'SMs'}, {device.total_memory / 1e9:.0f} GB"
        print(f"cuda:{index}: {device.name}, {gpu}, {size}")
    if not gpus:
        built = torch.version.cuda or torch.version.hip
        print(f"No GPU: {'torch finds none' if built else 'this build of torch is for the CPU only'}.")
    print("\ncpu\n  reference: every format, in numpy")
    absent = [Target.named(name) for name in COMPUTE_UNITS if all(gpu.name != name for gpu in gpus)]
    for target in dict.fromkeys([*gpus, *absent]):
        print(f"{target} ({_how_it_runs(target)})")
        states = _states(target)
        if target.unsupported and all(state.startswith("unavailable") for state in states.values()):
            print(f"  {target.unsupported}")
        else:
            print(*(f"  {backend}: {state}" for backend, state in states.items()), sep="\n")
