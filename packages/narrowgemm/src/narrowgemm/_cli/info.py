"""Show the device, the back ends, and why any is unavailable."""

import argparse
import platform
from importlib import metadata
from importlib.util import find_spec

import torch

from narrowgemm_formats import FORMATS

from .._dispatch.select import offers
from .._dispatch.settings import BACKENDS, Settings
from ..backend import GemmProblem, Operand, QuantizeProblem, View, dense_operand, kernels
from ..backend.targets import COMPUTE_UNITS, Target, device_target

_SHAPE = (1, 256, 1024)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _versions() -> dict[str, str]:
    names = ("narrowgemm-all", "narrowgemm", "torch", "triton", "flydsl")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _typical_problems(target: str) -> list[GemmProblem | QuantizeProblem]:
    gpu, operands = Target.named(target), {name: dense_operand(FORMATS[name], _SHAPE) for name in FORMATS}
    x, out = View.dense(torch.bfloat16, _SHAPE), View.dense(torch.bfloat16, (1, _SHAPE[1], _SHAPE[1]))
    sizes = (1, _SHAPE[1], *_SHAPE[1:])
    inputs = [*operands.values(), Operand(x)]
    return [
        *(GemmProblem(gpu, *sizes, a, w, out) for a in inputs for w in operands.values()),
        *(QuantizeProblem(gpu, x, f, operands[f.name], f.scale_rule(None)) for f in FORMATS.values()),
    ]


def _states(target: str) -> dict[str, str]:
    """For each GPU back end, the kernels that accept some ordinary problem, or else why none does."""
    backend_of = {kernel.name: kernel.backend for kernel in kernels()}
    accepting, reasons = set[str](), dict[str, str]()
    for problem in _typical_problems(target):
        answers = list(offers(problem, Settings(target), by_rank=True))
        accepting |= {offer.kernel.name for offer in answers if offer.reason is None}
        declined = {offer.kernel.name: offer.reason for offer in answers if offer.reason}
        reasons |= {backend_of[name]: why for name, why in declined.items() if "install" in why or "import" in why}
        if target not in COMPUTE_UNITS:
            reasons |= {backend_of[name]: why for name, why in declined.items() if why.startswith(target)}
    states = {}
    for backend in dict.fromkeys([*BACKENDS, *backend_of.values()]):
        names = sorted(name for name in accepting if backend_of[name] == backend)
        absent = f"the package narrowgemm-{backend} is not installed" if backend not in backend_of.values() else None
        why = absent or reasons.get(backend, f"it has no kernels for {target}")
        states[backend] = ", ".join(names) or f"unavailable: {why}"
    return {backend: state for backend, state in states.items() if backend != "reference"}


def _how_it_runs(target: str, cards: list[str | None]) -> str:
    if target in cards:
        return "on the card"
    if not target.startswith("gfx"):
        return "no such card, so its kernels cannot run here"
    if not find_spec("narrowgemm_emulator"):
        return "no such card, and narrowgemm-emulator is not installed"
    return f"no such card; {'emulated' if find_spec('triton') or find_spec('flydsl') else 'emulating it needs Triton'}"


def run(arguments: argparse.Namespace) -> None:
    versions = _versions()
    print(
        ", ".join(f"{name} {version}" for name, version in (versions | {"Python": platform.python_version()}).items())
    )
    if {"narrowgemm-all", "narrowgemm"} <= versions.keys():
        print("Both narrowgemm-all and the separate packages are installed. They hold the same files: keep one.")
    cards = [device_target(torch.device("cuda", index)).name for index in range(torch.cuda.device_count())]
    for index, card in enumerate(cards):
        device = torch.cuda.get_device_properties(index)
        size = f"{device.multi_processor_count} processors, {device.total_memory / 1e9:.0f} GB"
        print(f"cuda:{index}: {device.name}, {card}, {size}")
    if not cards:
        built = torch.version.cuda or torch.version.hip
        print(f"No GPU: {'torch finds none' if built else 'this build of torch is for the CPU only'}.")
    print("\ncpu\n  reference: every format, in numpy")
    for target in dict.fromkeys(filter(None, [*cards, *COMPUTE_UNITS])):
        print(f"{target} ({_how_it_runs(target, cards)})")
        for backend, state in _states(target).items():
            print(f"  {backend}: {state}")
