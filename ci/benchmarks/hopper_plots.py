"""Speed against M: a panel for each mode and plotted shape, with the peers and the floor."""

from . import hopper_cases as cases

_PLOTTED_SHAPES = [cases.CORE_SHAPES[0], cases.CORE_SHAPES[1], cases.UNSEEN_SHAPES[0]]


def _draw(axes, gemms):
    lines = {"narrowgemm": [(case, case["ours"]) for case in gemms]}
    for case in gemms:
        for name, microseconds in case["peers"].items():
            lines.setdefault(name, []).append((case, microseconds))
    for name, points in lines.items():
        axes.loglog([case["m"] for case, _ in points], [time for _, time in points], ".-", label=name)
    axes.loglog([case["m"] for case in gemms], list(map(cases.floor_of, gemms)), ":", color="grey", label="floor")
    axes.legend(fontsize=7)


def write_plots(gemms, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 2.6 * len(cases.ROWS)), layout="constrained")
    for row, panels in zip(cases.ROWS, figure.subplots(len(cases.ROWS), len(_PLOTTED_SHAPES)), strict=True):
        for (n, k), axes in zip(_PLOTTED_SHAPES, panels, strict=True):
            _draw(axes, [case for case in gemms if (case["mode"], case["n"], case["k"]) == (str(row), n, k)])
            axes.set_title(f"{row}, {n} x {k}", fontsize=9)
            axes.set(xlabel="M", ylabel="µs")
    figure.savefig(path, dpi=80)
