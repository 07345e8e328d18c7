"""Running one case and checking all that can be checked about it."""

from contextlib import nullcontext
from functools import lru_cache

import torch

from harness import Machine, cuda_target
from narrowgemm.backend import journal

from .arena import check_only_written, room_for

EMULATED = ("gfx950", "gfx1250")


class CannotFuzzError(Exception):
    """The GPU, a compiler or a problem that a kernel accepts is missing."""


def machine_for(arch):
    if arch == cuda_target():
        return Machine(arch, "cuda")
    if arch not in EMULATED:
        raise CannotFuzzError(f"this machine has no {arch} GPU, and only {' and '.join(EMULATED)} can be emulated")
    return Machine(arch, "cpu")


@lru_cache(maxsize=64)
def choices_for(case, arch):
    """The kernel, config and problem of each launch; none if a size is zero, or the kernel refuses the case."""
    return () if case.empty else case.call().choices(arch)


@torch.no_grad()
def check(case, machine):
    call, choices = case.call(), choices_for(case, machine.target)
    assert case.empty or choices, f"{case.kernel} does not offer {case.config_name} for this case"
    scratch = sum(room_for(size) for choice in choices for size in choice.plan.scratch.values())
    before = call.arena.poisoned(call.spare_bytes + scratch)
    inputs = call.write(before)
    # A second call takes the remembered choice and the compiled handle. Both copies live, so their addresses differ.
    for memory in [before.to(machine.device, copy=True) for _ in range(1 + case.twice)]:
        forced = call.forced(choices) if choices else nullcontext()
        with machine.running(), forced, journal() as ran, call.arena.lending(memory) as lent:
            result = call.run(memory, choices)
        assert case.empty or [(one.kernel, one.config) for one in ran] == [(one.kernel, one.config) for one in choices]
    after = memory.cpu()
    call.check(result, after, inputs, choices)
    check_only_written([*call.outputs, *lent], before, after)


def reproduce(arch, case):
    check(case, machine_for(arch))
