"""What follows loading, once for the whole model: checking the plan, the log, and compiling every kernel."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from narrowgemm._ops.precompile import compile_for
from narrowgemm.nn._plan import match_plan

from . import vllm_internals
from .gates import fuse_gates
from .methods import NarrowgemmExperts, NarrowgemmLinear
from .options import ROUTERS, Options, describe
from .stored import StoredCheckpoint

Outcome = NarrowgemmLinear | NarrowgemmExperts | str


class _Layer(NamedTuple):
    """`names` are vLLM's, then those of its fused parts. `outcome` is our method, or why vLLM keeps the layer."""

    module: Any
    names: Sequence[str]
    outcome: Outcome


_loading: list[_Layer] = []


def note(module: Any, names: Sequence[str], outcome: Outcome, stored: StoredCheckpoint | None = None) -> None:
    _loading.append(_Layer(module, names, outcome))
    vllm_internals.adapt_built_models(fuse_gates)
    vllm_internals.after_loading(module, partial(_finish, vllm_internals.engine_config(), stored))


def _check_plan(options: Options, layers: Sequence[_Layer]) -> None:
    names = [name for layer in layers for name in layer.names]
    for pattern, scheme in (options.plan or {}).items():
        never_quantized = scheme is None and pattern.endswith(("lm_head", *ROUTERS))
        if not never_quantized and not any(fnmatchcase(name, pattern) for name in names):
            known = ", ".join(dict.fromkeys(map(_without_numbers, names)))
            raise ValueError(f"the plan's pattern {pattern!r} matches no layer; vLLM has {known}")
    parts = {layer.names[0]: layer.names[1:] for layer in layers}
    routers = [name for name in parts if name.rpartition(".")[2] in ROUTERS]
    if overruled := match_plan(options.plan or {}, parts, {}, routers, parts)[2]:
        raise ValueError(f"the plan's {overruled[0]}")


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _summary(layers: Sequence[_Layer]) -> str:
    def went(outcome: Outcome) -> str:
        return f"vLLM, as {outcome}" if isinstance(outcome, str) else f"narrowgemm, {describe(outcome.source.scheme)}"

    counts = Counter((_without_numbers(layer.names[0]), went(layer.outcome)) for layer in layers)
    taken = sum(not isinstance(layer.outcome, str) for layer in layers)
    lines = [f"  {name} ({count}): {where}" for (name, where), count in counts.items()]
    return "\n".join([f"narrowgemm serves {taken} of {len(layers)} layers:", *lines])


def _finish(engine: vllm_internals.EngineConfig, stored: StoredCheckpoint | None) -> None:
    """vLLM calls this for each layer, after all have their weights. The first call does the work.

    A layer of ours with no layout by then was built and thrown away.
    """
    layers = [layer for layer in _loading if isinstance(layer.outcome, str) or layer.outcome.layout is not None]
    _loading.clear()
    if not layers:
        return
    if stored is not None and not engine.loads_dummies:
        stored.check_complete()
    if engine.has_every_layer:
        _check_plan(Options.of(engine.additional_config), layers)
    vllm_internals.log_once(_summary(layers))
    ours = [(layer.module, layer.outcome) for layer in layers if not isinstance(layer.outcome, str)]
    # Formats and layouts are constants in the traced graph, and vLLM reuses a graph whenever its config is the same.
    names = [layer.names[0] for layer in layers if not isinstance(layer.outcome, str)]
    constants = [(method.source.scheme, method.source.hadamard, method.format, method.layout) for _, method in ours]
    engine.distinguish_compiled_graphs(hashlib.sha256(repr((names, constants)).encode()).hexdigest())
    work = [each for module, method in ours for each in method.work(module)]
    compile_for(work, engine.max_tokens, sharers=engine.local_ranks)
