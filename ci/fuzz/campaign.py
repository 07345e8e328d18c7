"""A whole run on one architecture. Only its workers launch kernels."""

import math
import random
import sys
import time
from contextlib import closing
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from itertools import groupby, zip_longest
from pathlib import Path

import torch

from harness.workers import Lost, Workers

from . import results
from .checking import CannotFuzzError, machine_for
from .kinds import kind_of, subjects
from .search import Progress, is_usable, search
from .variants import variants_of

_SHORT_EXAMPLES = 6
_LONG_EXAMPLES = {"cuda": 6000, "cpu": 2200}


@dataclass(frozen=True, kw_only=True)
class Options:
    """`examples` is for each variant; None takes the profile's number."""

    arch: str
    profile: str = "short"
    kernels: tuple = ("*",)
    routed: bool = False
    seed: int = 0
    variants: int | None = None
    seconds: float = math.inf
    examples: int | None = None
    jobs: int = 1
    shrink_seconds: float = 60
    patience: float = 600
    output: Path | None = None


def _attempt(function, *arguments, tell):
    try:
        return function(*arguments)
    except CannotFuzzError as error:
        return Lost(str(error))


def _machine_and_gpu(arch):
    machine = machine_for(arch)
    return machine, torch.cuda.get_device_name() if machine.device == "cuda" else None


def _gathered(workers, tasks):
    answers = {task[1:]: answer for task, answer in workers.run((_attempt, *task) for task in tasks)}
    if reasons := [answer.reason for answer in answers.values() if isinstance(answer, Lost)]:
        raise CannotFuzzError("\n".join(reasons))
    return [answers[task] for task in tasks]


def _sample(variants, options):
    """At most `options.variants` of them, in their order."""
    count = min(options.variants or len(variants), len(variants))
    return [variants[index] for index in sorted(random.Random(options.seed).sample(range(len(variants)), count))]


def _searches(plans, chosen, machine, options):
    """Kernels take turns, so that a run cut short has met them all. Variants that share a compile stay together."""
    weights = {kernel: kind_of(kernel).weight for kernel in plans}
    share = _LONG_EXAMPLES[machine.device] / sum(weights[kernel] * len(plans[kernel][1]) for kernel in plans)
    queues = []
    for kernel in chosen:
        long = math.ceil(share * weights[kernel])
        examples = options.examples or (long if options.profile == "long" else _SHORT_EXAMPLES)
        tasks = [(search, one, machine, examples, options.seed, options.shrink_seconds) for one in plans[kernel][1]]
        queues.append([list(twins) for _, twins in groupby(tasks, lambda task: task[1].witness.tile)])
    return [task for turn in zip_longest(*queues, fillvalue=()) for twins in turn for task in twins]


def _updated(state, message):
    if not isinstance(message, Lost):
        return message
    return replace(state, failed=state.failed or state.case, error=state.error or message.reason, finished=True)


def _healthy(arch, result):
    return not isinstance(result, Lost) and (not getattr(result, "error", None) or is_usable(machine_for(arch)))


def run(options):
    """Each fuzzed kernel's entry, by name."""
    arch, long = options.arch, options.profile == "long"
    deadline = time.monotonic() + options.seconds
    with closing(Workers(options.jobs, options.patience, partial(_healthy, arch))) as workers:
        ((machine, gpu),) = _gathered(workers, [(_machine_and_gpu, arch)])
        records = subjects()
        named = [kernel for kernel in records if any(fnmatch(kernel.name, pattern) for pattern in options.kernels)]
        records = records if long and not options.examples else named  # the profile's examples are shared among all
        planned = _gathered(
            workers, [(variants_of, kernel.name, arch, options.seed, long, options.routed) for kernel in records]
        )
        plans = {
            kernel: (configs, _sample(variants, options))
            for kernel, (configs, variants) in zip(records, planned, strict=True)
            if variants
        }
        chosen = [kernel for kernel in named if kernel in plans]
        if not chosen:
            raise CannotFuzzError(f"no kernel for {arch} matches {' or '.join(options.kernels)}")
        headings = {kernel.name: results.heading(kernel, arch, gpu, options.profile, options.seed) for kernel in chosen}
        progress = {kernel.name: dict.fromkeys(plans[kernel][1], Progress()) for kernel in chosen}
        path = options.output and options.output / f"{arch}.json"

        def saved():
            entries = {
                kernel.name: headings[kernel.name] | results.tally(plans[kernel][0], progress[kernel.name], arch)
                for kernel in chosen
            }
            if path:
                results.write(path, arch, results.read(path) | entries)
            return entries

        last_saved = 0
        for (_, variant, *_), message in workers.run(_searches(plans, chosen, machine, options), deadline=deadline):
            states = progress[variant.witness.kernel]
            state = states[variant] = _updated(states[variant], message)
            if state.finished and state.error:
                print(
                    f"{state.error}\n\n{results.reproducer(state.failed or variant.witness, arch)}\n", file=sys.stderr
                )
            if state.error or time.monotonic() > last_saved + 1:
                last_saved = time.monotonic()
                saved()
        return saved()
