"""A run's results for each kernel, kept in one JSON file for each architecture."""

import json
from dataclasses import fields
from datetime import UTC, datetime
from importlib import import_module

from harness.sources import source_digest

_COMPILERS = {"triton": "Triton", "gluon": "Triton", "flydsl": "flydsl"}


def reproducer(case, arch):
    changed = [field.name for field in fields(case) if getattr(case, field.name) != field.default]
    arguments = ", ".join(f"{name}={getattr(case, name)!r}" for name in changed)
    kind = type(case).__name__
    return f"from fuzz import {kind}, Stored, reproduce\n\ncase = {kind}({arguments})\nreproduce({arch!r}, case)"


def compiler_of(kernel):
    """None for a back end that lies outside this repository."""
    compiler = _COMPILERS.get(kernel.backend)
    return compiler and f"{compiler} {import_module(compiler.lower()).__version__}"


def heading(kernel, arch, gpu, profile, seed):
    return {
        "backend": kernel.backend,
        "digest": source_digest(kernel.backend, arch),
        "date": datetime.now(UTC).date().isoformat(),
        "profile": profile,
        "seed": seed,
        "machine": "hardware" if gpu else "emulated",
        "gpu": gpu,
        "compiler": compiler_of(kernel),
    }


def tally(configs, progress, arch):
    """`progress` maps each of a kernel's variants to how far it has come."""
    reached = [variant.witness for variant, state in progress.items() if state.examples]
    failures = [(state.failed or variant.witness, state.error) for variant, state in progress.items() if state.error]
    return {
        "examples": sum(state.examples for state in progress.values()),
        "routed_examples": sum(state.examples for variant, state in progress.items() if variant.witness.routing),
        "empty_examples": sum(state.empty_examples for state in progress.values()),
        "variants": len(progress),
        "variants_finished": sum(state.finished for state in progress.values()),
        "configs": configs,
        "configs_reached": [name for name in configs if any(case.config_name == name for case in reached)],
        "formats": sorted({case.formats for case in reached}),
        "failures": [{"error": error, "reproducer": reproducer(case, arch)} for case, error in failures],
    }


def read(path):
    return json.loads(path.read_text())["kernels"] if path.exists() else {}


def write(path, arch, entries):
    """Atomically, since a run may be killed at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps({"arch": arch, "kernels": dict(sorted(entries.items()))}, indent=1) + "\n")
    draft.replace(path)
