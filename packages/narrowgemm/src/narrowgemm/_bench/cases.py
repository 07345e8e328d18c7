"""The shapes and formats to time, from flags or from a CSV file: ours, or one of AITER's tuning tables."""

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import torch

from narrowgemm_formats import FORMATS, Format

from .._csv import Line, listed, read_csv

HADAMARD = 32
FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
GEMM_OPTIONS = {
    "fast_accum": "call gemm or moe with fast_accum=True",
    "batch_invariant": "call gemm or moe with batch_invariant=True",
    "gate": "apply a SiLU gate in the GEMM's epilogue, or before quantizing",
    "masked": "give every expert M rows, as gemm's counts does",
}
QUANTIZER_OPTIONS = {
    "residual": "add a residual before quantizing",
    "norm": "apply an RMS norm before quantizing",
    "gate": GEMM_OPTIONS["gate"],
    "multiplier": "multiply by a vector before quantizing",
    "hadamard": f"rotate blocks of {HADAMARD} before quantizing",
}
OPTIONS = GEMM_OPTIONS | QUANTIZER_OPTIONS
_SIZES = ("m", "n", "k", "b", "batch", "experts", "top_k", "topk")
_TEXTS = ("activations", "weights", "options", "q_dtype_w")
_LOOK_ALIKES = {
    "options": "|".join(["option.*", *OPTIONS]),
    "top_k": r".*(top_?k|per_tok|active).*",
    "experts": r"e|.*expert.*",
    "batch": r".*batch.*",
}
_SPELLED = "element:scale:ROWSxCOLUMNS"
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

# AITER names a table's formats in its column q_dtype_w, or else only in the name of its file.
_AITER_TYPES = {
    "int8": "int8_row",
    "float8_e4m3fn": "fp8_row",
    "float8_e4m3fnuz": "fp8_row",
    "float8_e5m2": "bf8_row",
}
_AITER_FILES = {
    r"a4w4_blockscale_(un)?tuned_gemm": ("mxfp4", "mxfp4"),
    r"a8w8_blockscale_(bpreshuffle_)?(un)?tuned_gemm": ("fp8_group128", "fp8_block128"),
}


@dataclass(frozen=True)
class Case:
    """A GEMM; or, with no `weights` and N = 0, the quantizing of M x K bf16 values to `activations`.

    With `experts` the GEMM is grouped. With `top_k` too it is a whole layer of M tokens, with H in K and I in N.
    """

    activations: str
    weights: str
    m: int
    n: int
    k: int
    batch: int = 1
    options: tuple[str, ...] = ()
    experts: int = 0
    top_k: int = 0
    origin: str = field(default="", compare=False)

    def __str__(self) -> str:
        what = f"{self.activations} x {self.weights}" if self.weights else f"quantize to {self.activations}"
        sizes = [f"batch={self.batch}"] * (self.batch > 1) + [f"M={self.m}"] + [f"N={self.n}"] * (self.n > 0)
        routing = [f"{name}={count}" for name in ("experts", "top_k") if (count := getattr(self, name))]
        return " ".join([what, *sizes, f"K={self.k}", *routing, *self.options])


@dataclass(frozen=True)
class Overrides:
    """What flags say, which takes the place of a file's columns. With `quantize`, a GEMM stands for its quantizer."""

    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    activations: str = ""
    weights: str = ""
    options: tuple[str, ...] = ()
    quantize: bool = False


def kind_named(role: str, text: str, floats: bool) -> str:
    """The proper name of a format or, if `floats`, of a float type."""
    name = text.lower().removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    try:
        return name if floats and name in FLOATS else Format.of(name).name
    except ValueError as error:
        if re.fullmatch(r"\w+:\w+:(\d+|all)x(\d+|all)(:zero_point)?", name):
            raise ValueError(f"{role} is {text!r}: {error}") from None
        if not text:
            raise ValueError(f"no format is given for the {role}; use --{role}, or a column of that name") from None
        known = [*FORMATS, *(FLOATS if floats else ())]
        raise ValueError(f"{role} is {text!r}; use one of {', '.join(known)}, or {_SPELLED}") from None


def _formats_of(line: Line, file_name: str) -> tuple[str, str]:
    if "activations" in line.cells or "weights" in line.cells:
        return line.text("activations"), line.text("weights")
    for pattern, formats in _AITER_FILES.items():
        if re.search(pattern, file_name.lower()):
            return formats
    dtype = line.text("q_dtype_w").lower().removeprefix("torch.")
    return (_AITER_TYPES.get(dtype, dtype),) * 2


def _options_of(line: Line) -> set[str]:
    options = {word.strip("-").replace("-", "_") for word in re.findall(r"[^\s,;]+", line.text("options").lower())}
    if unknown := sorted(options - set(OPTIONS)):
        raise ValueError(f"options has {unknown[0]!r}; use any of {', '.join(OPTIONS)}")
    return options


def _check_options(case: Case) -> None:
    if case.top_k > case.experts:
        raise ValueError(f"top_k is {case.top_k}, but there are {case.experts or 'no'} experts; give at least as many")
    if case.experts and case.batch > 1:
        raise ValueError("both batch and experts are given; use one of them")
    if "masked" in case.options and (case.top_k or not case.experts):
        raise ValueError("masked is for one grouped GEMM; give experts, and no top_k")
    if "gate" in case.options and case.n % 2 and not case.top_k:
        raise ValueError(f"n is {case.n}, but a gate pairs up the weight's rows; use an even n")
    if "hadamard" in case.options and case.k % HADAMARD:
        raise ValueError(f"k is {case.k}, but hadamard rotates blocks of {HADAMARD}; use a multiple of that")


def _cases_of(path: Path | None, given: Overrides, line: Line) -> list[Case]:
    def sizes(name: str) -> Sequence[int]:
        return given.sizes.get(name) or [line.whole(name)]

    def optional(*names: str) -> int:
        return next(iter(given.sizes.get(names[0]) or (line.whole(name) for name in names if line.text(name))), 0)

    activations, weights = _formats_of(line, path.name if path else "")
    alone = "weights" in line.cells and not (weights or line.text("n") or given.sizes.get("n"))
    quantizer = given.quantize or alone
    activations = kind_named("activations", given.activations or activations, floats=not quantizer)
    weights = "" if quantizer else kind_named("weights", given.weights or weights, floats=False)
    asked = _options_of(line) | set(given.options)
    options = tuple(name for name in (QUANTIZER_OPTIONS if quantizer else GEMM_OPTIONS) if name in asked)
    if unused := [] if quantizer else sorted(asked - set(options)):
        raise ValueError(f"{unused[0]} is an option of quantizers; use it with --quantize")
    experts, top_k = (0, 0) if quantizer else (optional("experts"), optional("top_k", "topk"))
    batch = optional("batch", "b") or 1
    origin = f"{path}, line {line.number}: " if path else ""
    cases = []
    for n, k, m in product([0] if quantizer else sizes("n"), sizes("k"), sizes("m")):
        for kind in {activations, weights} - {"", *FLOATS}:
            Format.of(kind).data_shape((k,))
            if top_k and n % Format.of(kind).per_byte:
                raise ValueError(
                    f"n is {n}, but it is the second GEMM's K and {kind} packs two to a byte; use an even n"
                )
        cases.append(Case(activations, weights, m, n, k, batch, options, experts, top_k, origin))
        _check_options(cases[-1])
    return cases


def _look_alikes(columns: Collection[str], given: Overrides) -> list[str]:
    """A column such as num_experts may be a label or may be meant to count, so it is neither read nor refused."""
    present = {*columns, *(name for name, values in given.sizes.items() if values)}
    present |= {name for name, short in (("batch", "b"), ("top_k", "topk")) if short in present}
    notes = []
    for column in (column for column in columns if column not in (*_SIZES, *_TEXTS)):
        meant = next((name for name, pattern in _LOOK_ALIKES.items() if re.fullmatch(pattern, column)), None)
        if meant and meant not in present:
            notes.append(f"the column {column} is not read; if it should count, use a column named {meant}")
    return notes


def _read(path: Path, given: Overrides) -> tuple[list[Case], list[str]]:
    columns: dict[str, str] = {}

    def parse(line: Line) -> list[Case]:
        columns.update(line.cells)
        return _cases_of(path, given, line)

    needed = [name for name in ("m", "k") if not given.sizes.get(name)]
    needed = needed or ["n"] * (not given.quantize and not given.sizes.get("n"))
    rows, refused = read_csv(path, needed, parse, _SIZES, _TEXTS)
    for note in _look_alikes(columns, given):
        print(f"{path}: {note}", file=sys.stderr)
    complaints = refused if rows or refused else [f"{path}: it has no rows under its header"]
    return [case for row in rows for case in row], complaints


def gather(paths: Sequence[Path], given: Overrides) -> list[Case]:
    """Each case once, with those of one weight together. Every bad row is named before any work starts."""
    cases, complaints = [], []
    for path in paths:
        found, refused = _read(path, given)
        cases += found
        complaints += refused
    if complaints:
        raise ValueError(listed(complaints))
    if not paths:
        if absent := [f"-{name}" for name in ("mk" if given.quantize else "mnk") if not given.sizes.get(name)]:
            raise ValueError(f"name a CSV file of shapes, or give {', '.join(absent)}")
        cases = _cases_of(None, given, Line(0, {}))
    groups: dict[object, list[Case]] = {}
    for case in dict.fromkeys(cases):
        groups.setdefault(weight_of(case), []).append(case)
    return [case for group in groups.values() for case in group]


def weight_of(case: Case) -> tuple[object, ...]:
    """Cases that agree in this can share one prepared weight."""
    return case.activations, case.weights, case.batch, case.n, case.k, case.experts, case.top_k, "gate" in case.options
