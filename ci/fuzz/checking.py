"""Running one case and checking all that can be checked about it."""

from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache

import torch

from harness import Machine, cuda_target
from narrowgemm._dispatch.settings import Settings
from narrowgemm.backend import Choice, journal, kernels, pin

from .arena import check_only_written, room_for
from .cases import GemmCase
from .configs import is_split, tile_of
from .gemm_call import GemmCall
from .quantize_call import QuantizeCall

EMULATED = ("gfx950", "gfx1250")


class CannotFuzzError(Exception):
    """The card, a compiler or a problem that a kernel accepts is missing."""


def machine_for(arch):
    if arch == cuda_target():
        return Machine(arch, "cuda")
    if arch not in EMULATED:
        raise CannotFuzzError(f"this machine has no {arch} card, and only {' and '.join(EMULATED)} can be emulated")
    return Machine(arch, "cpu")


def kernel_named(name):
    return next(kernel for kernel in kernels() if kernel.name == name)


def call_of(case):
    return GemmCall(case) if isinstance(case, GemmCase) else QuantizeCall(case)


@lru_cache(maxsize=64)
def choice_for(case, arch):
    """The kernel, config and problem of a case with no size zero; None unless its record allows them."""
    kernel, problem = kernel_named(case.kernel), call_of(case).problem(Settings(target=arch))
    if kernel.declines(problem):
        return None
    configs = kernel.configs(replace(problem, target=problem.target._replace(compute_units=case.processors)))
    configs = [config for config in configs if is_split(config) == case.split and str(tile_of(config)) == case.tile]
    return Choice(kernel, sorted(configs, key=str)[case.pick % len(configs)], problem) if configs else None


def launch(case, arch, device):
    """Returns the call, its result, its plain inputs, its memory before and after, and the slots that it may write."""
    call, choice = call_of(case), None if case.empty else choice_for(case, arch)
    assert case.empty or choice, f"{case.kernel} does not offer {case.config_name} for this case"
    before = call.arena.poisoned(call.result_bytes + sum(map(room_for, choice.plan.scratch.values() if choice else ())))
    inputs = call.write(before)
    # A second call takes the remembered choice and the compiled handle. Both copies live, so their addresses differ.
    for memory in [before.to(device, copy=True) for _ in range(1 + case.twice)]:
        forced = pin(case.kernel, choice.config) if choice else nullcontext()
        with forced, journal() as ran, call.arena.lending(memory) as lent:
            result = call.run(memory)
        assert [(entry.kernel, entry.config) for entry in ran] == ([(choice.kernel, choice.config)] if choice else [])
    return call, result, inputs, before, memory.cpu(), [*call.outputs, *lent]


@torch.no_grad()
def check(case, machine):
    with machine.running():
        call, result, inputs, before, after, writable = launch(case, *machine)
    call.check(result, after, inputs, None if case.empty else choice_for(case, machine.target))
    check_only_written(writable, before, after)


def reproduce(arch, case):
    check(case, machine_for(arch))
