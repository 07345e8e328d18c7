"""The static gate: what the compiler makes of each AMD kernel. `python -m gates.static ARCH` records its baselines."""

import json
import sys
from collections import defaultdict

from counts.assembly import count
from fuzz.results import compiler_of

from .subjects import REPORTS, GateError, subjects

FOLDER = REPORTS / "static"
_EXACT = ("matrix_opcodes",)


def _compiled(launch, arch):
    """Its assembly, and the LDS that its launcher asks for."""
    if hasattr(launch, "variant"):
        from narrowgemm_flydsl.kernels import ARCHITECTURES

        return launch.assembly(), ARCHITECTURES[arch].lds_bytes(launch.variant)
    compiled = launch.compile(arch)
    return compiled.asm["amdgcn"], compiled.metadata.shared


def compiled_subjects(arch):
    """Those whose compiler is known. A back end that lies outside this repository has no baseline here."""
    return [subject for subject in subjects(arch) if compiler_of(subject.kernel)]


def measure(subject, arch):
    """Of the kernel's own choice of config: its first launch that does not merely copy rows."""
    problem = subject.problem
    launches = subject.kernel.plan(problem, subject.kernel.configs(problem)[0]).launches
    launch = next(one for one in launches if getattr(getattr(one, "function", None), "__name__", "") != "realign")
    assembly, lds = _compiled(launch, arch)
    counts = count(assembly)
    figures = {"spills": counts.spills, "scalar_spills": counts.scalar_spills, "vgprs": counts.vgprs, "lds_bytes": lds}
    if not counts.main_loop:
        return figures | {"instructions": counts.instructions}
    loop = {"other_per_mflop": round(counts.other_per_mflop, 1), "full_drains": counts.full_drains}
    return figures | loop | {"matrix_opcodes": sorted(counts.matrix_opcodes)}


def baseline_path(subject, arch):
    return FOLDER / f"{arch}-{compiler_of(subject.kernel).lower().replace(' ', '-')}.json"


def judge(subject, arch, figures):
    path = baseline_path(subject, arch)
    expected = json.loads(path.read_text()).get(str(subject)) if path.exists() else None
    advice = f'record it with: ./dev test -s "static_gate({arch})" -- --record'
    if expected is None:
        raise GateError(f"{path.name} has no baseline for {subject}; {advice}")
    worse = [
        f"{name} went from {before} to {figures.get(name)}"
        for name, before in expected.items()
        if name not in figures or (figures[name] != before if name in _EXACT else figures[name] > before)
    ]
    if worse:
        raise GateError(f"{subject}: {'; '.join(worse)}. If that is meant, {advice}")


def record(arch):
    files = defaultdict(dict)
    for subject in compiled_subjects(arch):
        files[baseline_path(subject, arch)][str(subject)] = measure(subject, arch)
    FOLDER.mkdir(exist_ok=True)
    for path, cases in files.items():
        lines = [f" {json.dumps(name)}: {json.dumps(figures)}" for name, figures in cases.items()]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1])
