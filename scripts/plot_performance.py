"""python -m scripts.plot_performance: draws docs/performance/kernels.json as a chart beside it."""

import json
from pathlib import Path

from matplotlib.figure import Figure

FOLDER = Path(__file__).parents[1] / "docs" / "performance"
MET, MISSED = "#0072b2", "#d55e00"
TICKS = 0.5, 0.75, 1, 1.5, 2, 3, 4, 6


def main() -> None:
    report = json.loads((FOLDER / "kernels.json").read_text())
    cases = [case for case in reversed(report["cases"]) if case["target"]]
    names, values, targets = ([case[key] for case in cases] for key in ("name", "value", "target"))
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots()
    lengths, colours = [x - 1 for x in values], [MET if case["met"] else MISSED for case in cases]
    axes.barh(names, lengths, left=1, height=0.6, color=colours)
    axes.plot(targets, names, "k|", markersize=14, markeredgewidth=2, label="target")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=1)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.minorticks_off()
    axes.set_xlabel(f"The CUDA peer's time over ours, on an {report['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(FOLDER / "kernels.png", dpi=110)


if __name__ == "__main__":
    main()
