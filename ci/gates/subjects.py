"""Which kernels an architecture has, and on which cases the gates take each."""

from pathlib import Path
from typing import NamedTuple

from harness.problems import combine_problem, quantize_problem, route_problem
from harness.usages import COMMON_PAIRS, GATE, KNOWN_FORMATS, NoCompilerError, accepts, gemm_usages, gpu_kernels
from narrowgemm._bench.cases import Case
from narrowgemm.backend import GemmKernel, Normalization, QuantizeKernel, RouteKernel
from narrowgemm_formats import Format

REPORTS = Path(__file__).parents[2] / "reports"

_COMMON_FORMATS = ("mxfp4", "fp8_row", "fp8_group128")
_GEMM_ROWS, _GEMM_N, _GEMM_K = (16, 2000), 4096, 4096
_QUANTIZER_ROWS, _QUANTIZER_K = 4096, 7168
_LAYER_TOKENS = (16, 2000)
_LAYER = {"n": 768, "k": 2048, "experts": 128, "top_k": 8}  # Qwen3-30B's
_FUSIONS = (
    {"residual": True, "norm": Normalization("rms", 1e-6), "norm_weight": True},
    {"gate": GATE},
    {"multiplier": True, "hadamard": 32},
)


class GateError(Exception):
    """The gate failed, or could not judge."""


class Subject(NamedTuple):
    """The timed gate runs `case` with the kernel pinned. The static gate compiles `problem`, its share of that."""

    kernel: object
    case: Case
    problem: object = None

    def __str__(self):
        return f"{self.kernel.name}: {self.case}"


def _by_pair(usages):
    """The first of each pair of formats."""
    seen = set()
    for usage in usages:
        if (usage.a, usage.w) not in seen:
            seen.add((usage.a, usage.w))
            yield usage


def _chosen(usages, thorough):
    """One pair of formats, or if `thorough` two common ones, one with zero points and one with a global scale."""
    usages = _by_pair(usages)
    if (first := next(usages, None)) is None or not thorough:
        return [first] if first else []
    others = list(usages)
    common = [usage for usage in others if (usage.a, usage.w) in COMMON_PAIRS]
    floats = [usage for usage in others if usage.a == "bfloat16"]
    rare = ([usage for usage in floats if getattr(Format.of(usage.w), part)] for part in ("zero_point", "global_scale"))
    return [first, *common[:1], *(found[0] for found in rare if found)]


def _gemm_subjects(kernel, arch, thorough):
    for usage in _chosen(gemm_usages(kernel, arch, ["dense"], [False]), thorough):
        for m in _GEMM_ROWS:
            yield Subject(kernel, Case(usage.a, usage.w, m, _GEMM_N, _GEMM_K), usage.problem(arch, m, _GEMM_N, _GEMM_K))
    for usage in _chosen(gemm_usages(kernel, arch, ["gather"], [True]), thorough=False):
        for tokens in _LAYER_TOKENS:
            case = Case(usage.a, usage.w, tokens, **_LAYER)
            routing = {"experts": case.experts, "top_k": case.top_k}
            yield Subject(kernel, case, usage.problem(arch, tokens * case.top_k, 2 * case.n, case.k, **routing))


def _quantizer_subjects(kernel, arch, thorough):
    def accepted(formats, **steps):
        options = tuple(name for name in steps if name != "norm_weight")
        for format in formats:
            if accepts(kernel, problem := quantize_problem(arch, format, _QUANTIZER_ROWS, _QUANTIZER_K, **steps)):
                yield Subject(kernel, Case(format, "", _QUANTIZER_ROWS, 0, _QUANTIZER_K, options=options), problem)

    plain = list(accepted(_COMMON_FORMATS))[: 1 + thorough] or list(accepted(KNOWN_FORMATS))[:1]
    fused = [subject for steps in _FUSIONS for subject in list(accepted(_COMMON_FORMATS, **steps))[:1]]
    rare = list(accepted(["nvfp4", "int4:float32:1x128:zero_point"]))
    return plain + fused + rare if thorough else plain + fused[:1]


def _routing_subjects(kernel, arch, thorough):
    """These are timed as part of a layer."""
    for tokens in _LAYER_TOKENS:
        case = Case("fp8_row", "mxfp4", tokens, **_LAYER)
        sizes = (arch, tokens, case.top_k, case.experts)
        problem = route_problem(*sizes) if isinstance(kernel, RouteKernel) else combine_problem(*sizes, case.k)
        yield from [Subject(kernel, case, problem)] * accepts(kernel, problem)


def subjects(arch, thorough=False):
    """Each kernel on one case of each sort, both at decode and at prefill. `thorough` adds formats and fused steps."""
    makers = {GemmKernel: _gemm_subjects, QuantizeKernel: _quantizer_subjects, object: _routing_subjects}
    try:
        return [
            subject
            for kernel in gpu_kernels()
            for subject in next(make for kind, make in makers.items() if isinstance(kernel, kind))(
                kernel, arch, thorough
            )
        ]
    except NoCompilerError as error:
        raise GateError(str(error)) from None
