"""python -m scripts.plot_performance: draws each kernel's speed in docs/performance."""

import json
from pathlib import Path

from matplotlib.figure import Figure

FOLDER = Path(__file__).parents[1] / "docs" / "performance"
MET, MISSED = "#0072b2", "#d55e00"
TICKS = 0.75, 1, 1.5, 2, 3, 4, 6


def main() -> None:
    report = json.loads((FOLDER / "kernels-h200.json").read_text())
    cases = [case for case in reversed(report["cases"]) if case["target"]]
    names, values, targets = ([case[key] for case in cases] for key in ("name", "value", "target"))
    lengths, colours = [x - 1 for x in values], [MET if case["met"] else MISSED for case in cases]

    figure = Figure(figsize=(9, 7.5), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, lengths, left=1, height=0.6, color=colours)
    axes.plot(targets, names, "k|", markersize=12, markeredgewidth=2, label="target")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=1)
    axes.set(xscale="log", xlabel="The CUDA peer's time over ours", title=report["device"])
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.minorticks_off()
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(FOLDER / "kernels.png", dpi=100)


if __name__ == "__main__":
    main()
