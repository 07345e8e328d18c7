"""The text of reports/moe.md and reports/hopper.md."""

from functools import partial

from . import quantizers, suites
from .experts import MODELS, SKEWED, UNIFORM
from .job import FAST, GROUPS_OF_128, OURS
from .tables import Cases, against, every_case, floor, number, provenance, ratio, table

_METHOD = """\
`PYTHONPATH=ci python -m benchmarks.hopper` makes this page. A ratio is the best peer's time over ours in the same run,
so above 1 we are ahead. Summaries are geometric means, with the target in brackets, and **bold** marks a missed target.
Times are microseconds of device time per call in a CUDA graph: the median of three rounds, with the contenders
interleaved in shuffled order, on Gaussian data and cold weights. Every contender gets the same codes and scales, has
dependent launch on if it has it, and is timed only after its output is checked. Ours is default dispatch with default
accumulation. The floor is the greater of the bytes at a copy's rate (3.03 TB/s on an H100, 4.3 on an H200) and the
operations at the data sheet's dense rate."""

_EXPERTS = """\
Each time is for the whole layer, from bf16 tokens, ids and routing weights to the summed output. Humming and vLLM's
Triton kernel run between vLLM's own sort, quantizers and sum. A peer that needs aligned sizes gets a larger layer, as
an engine would pad it; ours and the floor have the true sizes, and the floor counts only the experts that are hit.
Skewed routing follows Zipf's law with an exponent of 1.2."""


def _names(row):
    return ", ".join(peer.name for peer in row.peers)


def _summary(cases, rows, phases, least=None, targets=True, fast=False):
    """With `fast`, the last phase is shown again with `fast_accum`."""
    lines = []
    for mode, row in rows.items():
        own = cases.where(mode=mode)
        parts = [own.where(tokens=tokens) for tokens in phases.values()]
        cells = [part.cell(least=targets and target) for part, target in zip(parts, row.targets, strict=True)]
        has_fast = any(FAST in record["times"] for record in parts[-1].records)
        beside = [parts[-1].cell(partial(ratio, ours=FAST)) if has_fast else ""] * fast
        lines.append([mode, _names(row), *cells, *beside, own.worst(least)])
    return table(lines, "Mode", "Peers", *phases, *["With `fast_accum`"] * fast, "Worst case")


def _over_floor(record):
    return record["times"][OURS] / floor(record) if OURS in record["times"] and floor(record) else None


def _floors(cases, rows, phases):
    lines = [[mode, *(cases.where(mode=mode, tokens=ms).cell(_over_floor) for ms in phases.values())] for mode in rows]
    return table(lines, "Mode", *phases)


def _scratch(cases):
    def most(model, tokens):
        found = cases.where(subjects=[model], tokens=[tokens]).values(lambda record: record["scratch"])
        return number(max(found) / 1e6) if found else ""

    tokens = [m for phase in suites.EXPERT_PHASES.values() for m in phase]
    lines = [[model, *shape, *(most(model, m) for m in tokens)] for model, shape in MODELS.items()]
    return table(lines, "Model", "E", "k", "H", "I", *(f"MB at T = {m}" for m in tokens))


def _four_bit(cases, phases):
    def slowdown(record, ours=OURS):
        times = record["times"]
        return times[ours] / times[GROUPS_OF_128] if ours in times and GROUPS_OF_128 in times else None

    def fast_ratio(record):
        return ratio(record, FAST) if FAST in record["times"] else None

    lines = []
    for mode, most in suites.FOUR_BIT_COSTS.items():
        parts = [cases.where(mode=mode, tokens=ms) for ms in phases.values()]
        costs = [part.cell(slowdown, most=most) for part in parts]
        costs += [parts[-1].cell(partial(slowdown, ours=FAST), most=most)]
        ratios = [part.cell(least=1) for part in parts] + [parts[-1].cell(fast_ratio, least=1)]
        lines.append([mode, *costs, *ratios])
    columns = [*phases, "with `fast_accum`"]
    return table(lines, "Mode", *(f"{what}: {name}" for what in ("Cost", "Ratio") for name in columns))


_FOUR_BIT = "The cost is our time over that of our int4 in groups of 128, and the ratio is against Humming."


def _untuned(cases):
    lines = []
    for mode in suites.DENSE_ROWS:
        tuned = [cases.where("dense", mode, tokens=tokens).mean() for tokens in suites.DENSE_PHASES.values()]
        parts = [cases.where("untuned", mode, tokens=tokens) for tokens in suites.UNTUNED_PHASES.values()]
        cells = [part.cell(least=mean and suites.UNTUNED_SHARE * mean) for part, mean in zip(parts, tuned, strict=True)]
        lines.append([mode, *cells, cases.where("untuned", mode).worst()])
    return table(lines, "Mode", *suites.UNTUNED_PHASES, "Worst case")


def _quantizers(cases):
    cells = {}
    for record in cases.records:
        times, target = record["times"], suites.FUSIONS.get(record["variant"], 0.85)
        if {OURS, quantizers.COPY} <= times.keys():
            share = record["bytes"] / times[OURS] / (record["copied"] / times[quantizers.COPY])
            cell = against(share, target) if record["m"] > 64 else f"{times[OURS]:.1f} µs"
            cells.setdefault((record["mode"], record["variant"]), {})[record["m"]] = cell
    lines = [[*name, *(row.get(m, "") for m, _ in suites.QUANTIZER_SHAPES)] for name, row in cells.items()]
    return table(lines, "Format", "Fused with", *(f"{m} x {k}" for m, k in suites.QUANTIZER_SHAPES))


def _experts_page(cases, digest):
    layers, four_bit = cases.where("experts"), cases.where("4-bit experts")
    summary = partial(_summary, rows=suites.EXPERT_ROWS, phases=suites.EXPERT_PHASES, fast=True)
    tuned = layers.where(subjects=suites.TUNED_MODELS, variant=UNIFORM)
    skewed_phases = dict(list(suites.EXPERT_PHASES.items())[1:])
    skewed_rows = {mode: row._replace(targets=row.targets[1:]) for mode, row in suites.EXPERT_ROWS.items()}
    return [
        *("# Mixture of experts on Hopper", _METHOD, _EXPERTS, *provenance(layers, digest)),
        *("## Uniform routing", f"Over {', '.join(suites.TUNED_MODELS)}."),
        summary(tuned, least=suites.LEAST_EXPERTS_RATIO),
        *("Our time over the floor:", _floors(tuned, suites.EXPERT_ROWS, suites.EXPERT_PHASES)),
        *("## Skewed routing", _summary(layers.where(variant=SKEWED), skewed_rows, skewed_phases, targets=False)),
        *("## Models that nothing was tuned for", f"Over {' and '.join(suites.UNTUNED_MODELS)}."),
        summary(layers.where(subjects=suites.UNTUNED_MODELS), targets=False),
        *("## Scratch", "The most that a call of ours holds beside its output, in any mode.", _scratch(layers)),
        *("## Other 4-bit formats", _FOUR_BIT, *provenance(four_bit, digest)),
        _four_bit(four_bit, {"Decode": (1, 16, 128), "Prefill": (4096,)}),
        *("## Every case", *every_case(layers, "T"), *every_case(four_bit, "T")),
    ]


def _dense_page(cases, digest):
    def shapes(sizes):
        return f"(N, K) = {str(sizes)[1:-1]}"

    def tokens(phases):
        return " ".join(f"{name} is M = {str(ms)[1:-1]}." for name, ms in phases.items())

    def summary(suite, rows, phases, fast=True):
        return _summary(cases.where(suite), rows, phases, fast=fast)

    other_rows = dict.fromkeys(suites.OTHER_MODES, suites.Row((suites.peers.Bf16,), (None,) * 3))
    sections = {
        "dense": (
            "Dense GEMM",
            f"Over {shapes(suites.SHAPES)}. {tokens(suites.DENSE_PHASES)} At decode an ordinary kernel runs between "
            "two GEMMs, as in a model, and its own time is taken off. Activations are quantized beforehand. CUTLASS "
            "and Humming never promote their fp8 accumulators, so prefill is also shown with our `fast_accum`.",
            summary("dense", suites.DENSE_ROWS, suites.DENSE_PHASES),
            "Our time over the floor:",
            _floors(cases.where("dense"), suites.DENSE_ROWS, suites.DENSE_PHASES),
        ),
        "untuned": (
            "Shapes that nothing was tuned for",
            f"Over {shapes(suites.UNTUNED_SHAPES)}. {tokens(suites.UNTUNED_PHASES)} The target is "
            f"{suites.UNTUNED_SHARE} of the mean above.",
            _untuned(cases),
        ),
        "block": (
            "A Llama-3-8B block without attention",
            "Ours fuses the norms and residual sums into its quantizers, and the gate into a GEMM. A peer's GEMMs run "
            "between steps that Inductor fuses, as in vLLM.",
            summary("block", suites.BLOCK_ROWS, suites.BLOCK_PHASES),
            "Our time over the floor:",
            _floors(cases.where("block"), suites.BLOCK_ROWS, suites.BLOCK_PHASES),
        ),
        "wan": (
            "MX activations on Wan2.2's shapes",
            f"Over {shapes(suites.WAN_SHAPES)}. Our times include converting the activations for the matrix units.",
            summary("wan", suites.WAN_ROWS, suites.WAN_PHASES),
        ),
        "wan block": (
            "A Wan2.2 A14B block without attention",
            "Ours fuses the layer norms into its quantizers. The peer is the same block in bf16, fused by Inductor.",
            summary("wan block", suites.WAN_BLOCK_ROWS, suites.WAN_PHASES),
        ),
        "4-bit dense": (
            "Other 4-bit formats",
            f"Over {shapes(suites.LLAMA_SHAPES)}. {_FOUR_BIT}",
            _four_bit(cases.where("4-bit dense"), suites.DENSE_PHASES),
        ),
        "other": (
            "Modes with no quantized peer",
            "At N = K = 4096.",
            summary("other", other_rows, suites.OTHER_PHASES, fast=False),
        ),
        "quantizers": (
            "Quantizers",
            "bf16 input. Large inputs show the share of a copy's bytes per second, and small ones their time.",
            _quantizers(cases.where("quantizers")),
        ),
    }
    parts = ["# Speed on Hopper", f"{_METHOD} [The experts layer](moe.md) has its own page."]
    for suite, (title, words, *tables) in sections.items():
        measured = cases.where(suite)
        parts += [f"## {title}", words, *(tables if measured.records else ()), *provenance(measured, digest)]
    parts.append("## Every case")
    for suite, (title, *_) in sections.items():
        if suite != "quantizers" and (tables := every_case(cases.where(suite))):
            parts += [f"### {title}", *tables]
    return parts


def pages(stored, jobs, digest):
    cases = Cases([(job, case) for job in jobs for case in job.cases], stored)
    parts = {"moe.md": _experts_page(cases, digest), "hopper.md": _dense_page(cases, digest)}
    return {name: "\n\n".join(text) + "\n" for name, text in parts.items()}
