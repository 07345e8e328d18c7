"""The text of reports/hopper.md, from the records of one run."""

from collections import defaultdict
from statistics import geometric_mean

from tabulate import tabulate

from . import hopper_cases as cases

_METHOD = """\
Measured on hardware: {card}, {date}, {versions}. One command makes this page:
`PYTHONPATH=ci python -m benchmarks.hopper`.

A ratio is the fastest peer's time over ours, so above 1 we are ahead, and **bold** marks a missed target. Times are
microseconds of device time per call in a CUDA graph: the median of three rounds, with rivals interleaved in shuffled
order, on Gaussian data, with weights rotated through 256 MB so that they are cold. Ours are default dispatch with
default accumulation, and every element of each timed case was checked. torch uses its precise accumulation. Humming
runs at its defaults with row scales, where it never promotes its short accumulator. `torch._int_mm` applies no scales,
and fewer than 32 tokens are padded for it beforehand. Activations are quantized beforehand, but our times include
widening MX activations to bf16. The floor is the greater of the bytes at a copy's 3.03 TB/s and the operations at the
data sheet's dense rate. [The Hopper kernels](../docs/hopper.md) explains the designs and the shortfalls."""

_STALE = {
    "source": "**Stale: the kernels' source has changed since this run.**",
    "table": "**Stale for the tuned shapes: the shipped table has changed since this run.**",
    "model": "**Stale for shapes and modes with no tuned row: the cost model has changed since this run.**",
}


def _table(rows, *headers):
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def _shown(value, met):
    return f"{value:.2f}" if met else f"**{value:.2f}**"


def _against(value, target):
    return f"{_shown(value, value >= target)} ({target:.3g})"


def _ratio(case):
    return min(case["peers"].values()) / case["ours"]


def _mean(gemms):
    return geometric_mean(map(_ratio, gemms))


def _select(gemms, row, shapes):
    return [case for case in gemms if case["mode"] == str(row) and (case["n"], case["k"]) in shapes]


def _pipelines(gemms):
    """The decode and the prefill cases that a peer ran."""
    ran, most = [case for case in gemms if case["peers"]], max(cases.DECODE)
    return [case for case in ran if case["m"] <= most], [case for case in ran if case["m"] > most]


def _name(case):
    return f"{case['m']} x {case['n']} x {case['k']}"


def _summary(gemms, shapes, share=1.0):
    rows = []
    for row in cases.ROWS:
        decode, prefill = _pipelines(_select(gemms, row, shapes))
        if decode and prefill:
            worst, peers = min(decode + prefill, key=_ratio), dict.fromkeys(prefill[-1]["peers"])
            means = _against(_mean(decode), share * row.decode), _against(_mean(prefill), share * row.prefill)
            rows.append([row, ", ".join(peers), *means, _against(_ratio(worst), row.least), _name(worst)])
    return _table(rows, "Mode", "Peer", "Decode (target)", "Prefill (target)", "Worst case (target)", "Its M x N x K")


def _core(gemms):
    core = [case for case in _select(gemms, cases.A8W4, cases.CORE_SHAPES) if case["extras"]]
    rows = []
    for work, group, target in zip(("Decode", "Prefill"), _pipelines(core), (1.2, 1.05), strict=True):
        serial = geometric_mean(case["peers"]["Humming"] / case["extras"]["ours without overlap"] for case in group)
        both = geometric_mean(case["extras"]["Humming with use_pdl"] / case["ours"] for case in group)
        rows.append([f"{work}, against Humming", _against(_mean(group), target), f"{serial:.2f}", f"{both:.2f}"])
    for case in core:
        if torch := [time for name, time in case["extras"].items() if name.startswith("torch")]:
            serial = min(torch) / case["extras"]["ours without overlap"]
            work = f"{_name(case)}, against torch's fastest fp8 GEMM"
            rows.append([work, _against(min(torch) / case["ours"], 1.65), f"{serial:.2f}", ""])
    return _table(rows, "Work", "Ratio (target)", "Ours without dependent launch", "Against Humming with `use_pdl`")


def _quantizers(records):
    cells = defaultdict(list)
    for case in records:
        small = case["rows"] <= max(cases.DECODE)
        cell = f"{_shown(case['time'], case['time'] < 2.5)} µs (2.5)" if small else _against(case["share"], 0.85)
        cells[case["format"]].append(cell)
    return _table([[name, *row] for name, row in cells.items()], "Format", *map(str, cases.QUANTIZER_SHAPES))


def _costs(kinds):
    rows = []
    for row in cases.ROWS:
        gemms = _select(kinds["gemms"], row, cases.SHAPES)
        hosts = [case for case in kinds["host_costs"] if case["mode"] == str(row)]
        if gemms and hosts:
            host = max(hosts, key=lambda case: case["ours"] / case["torch"])
            decode = [case for case in gemms if case["m"] in cases.DECODE]
            scratch = (f"{max(case['scratch'] for case in group) / 1e6:.1f}" for group in (decode, gemms))
            size = max(case["size"] for case in gemms)
            eager = f"{_shown(host['ours'], host['ours'] <= host['torch'])} ({host['torch']:.2f})"
            rows.append([row, f"{size:.3f}" if size <= 1.02 else f"**{size:.3f}**", *scratch, eager])
    headers = "Prepared over plain bytes (1.02)", "Scratch at decode, MB", "At any M", "Host µs (`torch._scaled_mm`)"
    return _table(rows, "Mode", *headers)


def _boundaries(records):
    rows = []
    for row in cases.ROWS:
        if found := [case for case in records if case["mode"] == str(row)]:
            worst, mean = max(found, key=lambda case: case["regret"]), geometric_mean(c["regret"] for c in found)
            counts = len({(case["n"], case["k"]) for case in found}), len(found)
            rows.append([row, *counts, f"{mean:.3f}", _shown(worst["regret"], worst["regret"] <= cases.MOST_REGRET)])
        else:
            rows.append([row, 0, 0, "", "**not measured**"])
    return _table(rows, "Mode", "Shapes", "Cases", "Mean", f"Worst ({cases.MOST_REGRET})")


def _misses(records):
    rows = [
        [case["mode"], _name(case), _shown(case["regret"], False), case["guess"], case["best"], f"{case['time']:.1f}"]
        for case in sorted(records, key=lambda case: -case["regret"])
        if case["regret"] > cases.MOST_REGRET
    ]
    count = f"The heuristic misses its target in {len(rows)} of these {len(records)} cases."
    table = _table(rows, "Mode", "M x N x K", "Over the best", "Chosen", "Best", "Its time")
    return [count] * bool(records) + [table] * bool(rows)


def _neighbours(records):
    cells = defaultdict(list)
    for case in records:
        cells[case["mode"], case["beside"]].append(f"{case['ours']:.1f} / {case['neighbour']:.1f}")
    return _table([[*modes, *row] for modes, row in cells.items()], "Mode", "Beside", "M = 16", "256", "4096")


def _refusals(gemms):
    refused = defaultdict(list)
    for case in gemms:
        for peer, reason in case["refused"].items():
            refused[case["mode"], peer, reason.replace("|", "/")].append(_name(case))
    rows = [[mode, peer, f"`{reason}`", ", ".join(names)] for (mode, peer, reason), names in refused.items()]
    return _table(rows, "Mode", "Peer", "Its reason", "M x N x K")


def _every_case(gemms, row):
    rows = [
        [
            *(case["n"], case["k"], case["m"], f"{case['ours']:.1f}"),
            " / ".join(f"{time:.1f}" for time in case["peers"].values()) or "refused",
            _shown(_ratio(case), _ratio(case) >= row.least) if case["peers"] else "",
            *(f"{cases.floor_of(case):.1f}", f"{case['scratch'] / 1e6:.1f}"),
        ]
        for case in _select(gemms, row, cases.SHAPES + cases.UNSEEN_SHAPES)
    ]
    peers = " / ".join(dict.fromkeys(name for case in gemms if case["mode"] == str(row) for name in case["peers"]))
    return f"### {row}\n\n{_table(rows, 'N', 'K', 'M', 'Ours', peers, 'Ratio', 'Floor', 'Scratch, MB')}"


def notices(records, source, choices):
    """What a reader must know before trusting the figures."""
    run, last = records[0], records[-1]
    stale = [_STALE[name] for name, digest in choices.items() if run["choices"][name] != digest]
    stale += [_STALE["source"]] * (run["source"] != source)
    stopped = f"**The run was stopped early, during `{last.get('mode')}` in its `{last['kind']}` stage.**"
    return [
        *stale,
        *[stopped + " `--resume` measures the rest." * (not stale)] * (last["kind"] != "end"),
        *(f"**Failed:** `{record['job']}`: `{record['error']}`" for record in records if record["kind"] == "failure"),
    ]


def report(records, source, choices):
    kinds = defaultdict(list)
    for record in records:
        kinds[record["kind"]].append(record)
    run, gemms = kinds["run"][0], kinds["gemms"]
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    date = " and ".join(dict.fromkeys(part["date"] for part in kinds["run"]))
    parts = [
        "# Speed on Hopper",
        *notices(records, source, choices),
        _METHOD.format(**run | {"versions": versions, "date": date}),
        "## Every mode",
        f"Geometric means over (N, K) = {str(cases.SHAPES)[1:-1]}. Decode is M = {cases.DECODE}. Prefill is M = "
        f"{cases.PREFILL}, and 32760 on the shapes with 13824. The shipped table has rows for these shapes.",
        _summary(gemms, cases.SHAPES),
        "![Time against M, with the peers and the floor](hopper.png)",
        f"## {cases.A8W4} on the first four shapes",
        _core(gemms),
        "## Shapes that nothing was tuned for",
        f"(N, K) = {str(cases.UNSEEN_SHAPES)[1:-1]} at M = {cases.UNSEEN_TOKENS}, against 0.9 of each target.",
        _summary(gemms, cases.UNSEEN_SHAPES, 0.9),
        "## The heuristic against our best config",
        f"Every mode runs {cases.UNSEEN_SHAPES[0]}, and each other shape in `shapes/` that has no tuned row runs in "
        "one mode. The model was fitted to none of them. The cases lie on both sides of every M up to "
        f"{cases.MOST_SURVEYED_TOKENS} at which the heuristic's tile changes. As in [the tuner](../docs/tuning.md), "
        "every config is checked and timed once, and any that lead are timed five times more beside the heuristic's.",
        _boundaries(kinds["boundaries"]),
        *_misses(kinds["boundaries"]),
        "## Modes with no peer",
        "Microseconds at N = K = 4096, and those of the nearest mode that has a peer.",
        _neighbours(kinds["neighbours"]),
        "## Quantizers",
        "bf16 input of (rows, K). Large inputs show the share of a copy's bytes per second.",
        _quantizers(kinds["quantizers"]),
        "## Memory and host time",
        "Scratch is freed with the call. Host time is an eager call's, at the worse of M = 16 and 256.",
        _costs(kinds),
        "## Cases that a peer refuses",
        _refusals(gemms),
        "## Every case",
        *(_every_case(gemms, row) for row in cases.ROWS),
    ]
    return "\n\n".join(parts) + "\n"
