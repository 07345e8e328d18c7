"""Compiling in parallel every kernel that some calls can need, at any number of tokens.

1. Forked workers describe the calls at every number of tokens, on meta tensors, and find the distinct launches.
2. They compile those, which fills the compilers' caches on disk. They never touch the GPU.
3. This process makes one real call for each, which loads it. That also compiles whatever the workers could not.
   It also has the kernels rank their configs for the smaller numbers of tokens.
"""

import multiprocessing
import os
import random
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple, Protocol

import torch
from tqdm import tqdm

from .._dispatch.settings import Settings, current_settings
from .._tensor.experts import Experts
from .._tensor.qtensor import QTensor
from ..backend.operands import ALIGNMENT
from ..backend.targets import Target
from .library import Call, program_of

_MOST_WORKERS = 32  # a compiler takes several hundred MB
_TOKENS_IN_A_TASK = 256
# Kernels remember how they rank their configs for neighbouring numbers of tokens, and few tokens have the most configs.
_RANKING_STEP, _RANKED_TOKENS = 8, 512
_META = torch.device("meta")


class Work(Protocol):
    """A named tuple of all of a call's arguments but those with a row for each token."""

    @property
    def device(self) -> torch.device: ...

    def __iter__(self) -> Iterator[Any]: ...

    def calls(self, tokens: int) -> Sequence[Call]:
        """Their records, which need no values."""

    def run(self, tokens: int) -> None: ...


class _OnTarget(Settings):
    """The caller's settings, under which meta tensors stand for those of one GPU."""

    gpu: Target

    def target_for(self, device: torch.device) -> Target:
        return self.gpu


class _Job(NamedTuple):
    real: Work
    on_meta: Work
    settings: _OnTarget

    def launches(self, tokens: int) -> Iterator[tuple[int, Any]]:
        """Each with a hash of the code that it runs. Forked processes agree on hashes."""
        for call in self.on_meta.calls(tokens):
            for step in program_of(call, _META, self.settings).steps:
                choice = step.choice
                for index, launch in enumerate(choice.plan.launches):
                    yield hash(getattr(launch, "code_key", None) or (choice.kernel.name, choice.config, index)), launch


class _Sighting(NamedTuple):
    tokens: int
    job: int
    code: int


def _on_meta(value: Any, traits: list[Any]) -> Any:
    """With a meta tensor of the same strides and alignment in place of each. All else about it goes into `traits`."""
    if isinstance(value, torch.Tensor):
        offset = value.data_ptr() % ALIGNMENT // value.element_size()
        traits.append((value.device, value.dtype, value.shape, value.stride(), offset))
        memory = torch.empty(value.untyped_storage().size() + offset, dtype=value.dtype, device=_META)
        return memory.as_strided(value.shape, value.stride(), offset)
    if isinstance(value, QTensor | Experts):
        weights = [value] if isinstance(value, QTensor) else [value.gate_up, value.down]
        traits += [repr(value), *[(repr(q), q.hadamard) for q in weights]]
        return value.map(lambda tensor: _on_meta(tensor, traits))
    if isinstance(value, Mapping):
        traits += value
        return {name: _on_meta(part, traits) for name, part in value.items()}
    traits.append(repr(value))
    return value


def _distinct_jobs(work: Sequence[Work]) -> list[_Job]:
    jobs: dict[Hashable, _Job] = {}
    for real in work:
        if real.device == _META:
            raise ValueError("a weight is on the meta device; load it first")
        traits: list[Any] = []
        on_meta, settings = type(real)(*[_on_meta(field, traits) for field in real]), _OnTarget(*current_settings())
        settings.gpu = current_settings().target_for(real.device)
        jobs.setdefault(tuple(traits), _Job(real, on_meta, settings))
    return list(jobs.values())


_jobs: Sequence[_Job] = ()  # in a worker


def _start_worker(jobs: Sequence[_Job]) -> None:
    global _jobs
    _jobs = jobs


def _survey(job: int, counts: range) -> list[_Sighting]:
    first = {code: tokens for tokens in reversed(counts) for code, _ in _jobs[job].launches(tokens)}
    return [_Sighting(tokens, job, code) for code, tokens in first.items()]


def _compile(sighting: _Sighting) -> None:
    job = _jobs[sighting.job]
    launch = dict(job.launches(sighting.tokens))[sighting.code]
    if hasattr(launch, "compile"):
        launch.compile(str(job.settings.gpu))


@contextmanager
def _workers(jobs: Sequence[_Job], sharers: int) -> Iterator[Executor]:
    count = max(1, min(len(os.sched_getaffinity(0)) // sharers, _MOST_WORKERS))
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (jobs,))
    process = multiprocessing.current_process()
    daemon, process.daemon = process.daemon, False  # a server's workers are daemons, which may not have children
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
            pool.submit(int)  # the first task forks them all
        yield pool
    finally:
        process.daemon = daemon
        pool.shutdown(cancel_futures=True)


def _compile_apart(jobs: Sequence[_Job], max_tokens: int, sharers: int, progress: bool) -> list[_Sighting]:
    """Where each job first makes each of its launches."""
    counts = range(1, max_tokens + 1)
    spans = [counts[start : start + _TOKENS_IN_A_TASK] for start in range(0, max_tokens, _TOKENS_IN_A_TASK)]
    with _workers(jobs, sharers) as pool:
        surveys = [pool.submit(_survey, job, span) for job in range(len(jobs)) for span in spans]
        last_first = sorted((each for survey in surveys for each in survey.result()), reverse=True)
        distinct = list({each.code: each for each in last_first}.values())  # large tiles take longest, so they start
        if sharers > 1:  # then each finds most of its kernels in the cache, from the others
            random.Random(os.getpid()).shuffle(distinct)
        compiles = as_completed([pool.submit(_compile, each) for each in distinct])
        for _ in tqdm(compiles, "narrowgemm: compiling", len(distinct), unit="kernel", delay=1, disable=not progress):
            pass
    return list({(each.job, each.code): each for each in last_first}.values())


def compile_for(work: Sequence[Work], max_tokens: int, *, sharers: int = 1, progress: bool = True) -> None:
    """`sharers` is the number of processes on this machine that do the same at the same time."""
    jobs = _distinct_jobs(work)
    for job in jobs:
        list(job.launches(1))  # bad arguments raise here, and the workers inherit the imports
    jobs = [job for job in jobs if job.settings.gpu.name is not None and job.settings.backend != "reference"]
    sightings = _compile_apart(jobs, max_tokens, sharers, progress) if jobs else []
    for job, tokens in product(jobs, range(_RANKING_STEP, min(max_tokens, _RANKED_TOKENS) + 1, _RANKING_STEP)):
        for call in job.on_meta.calls(tokens):
            program_of(call, _META, job.settings)
    with torch.no_grad():
        for index, tokens in sorted({(each.job, each.tokens) for each in sightings}):
            jobs[index].real.run(tokens)
