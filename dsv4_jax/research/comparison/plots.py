"""Plots a comparison. No name or token is drawn, since matplotlib would read `$` as maths."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dsv4_jax.research.comparison.gaps import CHOICES, HIDDEN_TOLERANCE, LayerGap
from dsv4_jax.research.comparison.result import Result
from dsv4_jax.research.comparison.summary import gaps

BLUE, ORANGE, GREEN, PINK, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#666666"
COLOURS = {"B against A": BLUE, "B replaying A": GREEN, "A's own noise": ORANGE}
SMALLEST = 1e-8  # a log axis would otherwise be spent on tokens whose probability is 1


class Plot(Figure):
    """Extends `Figure` so that a notebook can show it without pyplot."""

    def _repr_png_(self, dpi: int = 100) -> bytes:
        """Returns a PNG. A notebook shows a plain `Figure` only once pyplot has drawn one."""
        self.savefig(image := io.BytesIO(), format="png", dpi=dpi)
        return image.getvalue()


def plot(comparison: Result) -> Plot:
    """Draws the tokens' differences and, if the runs were traced, the layers'."""
    rows = 2 if comparison.layers else 1
    figure = Plot(figsize=(10, 3.8 * rows), layout="constrained")
    panels = figure.subplots(rows, 2, squeeze=False).ravel()
    _by_position(panels[0], comparison)
    _distribution(panels[1], comparison)
    if comparison.layers:
        _hidden_states(panels[2], comparison.layers, comparison.replayed_layers)
        _choices(panels[3], comparison.layers)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2)}
            axes.legend(ncols=2, fontsize="small", frameon=False, **below)
    return figure


def _by_position(axes: Axes, comparison: Result) -> None:
    axes.set_title("Each token's difference")
    sizes, positions = comparison.gap.sizes, comparison.places[:, 1]
    if not sizes.any():
        _empty(axes, "No token differs")
        return
    shown = np.maximum(sizes[sizes > 0], SMALLEST)
    size = float(np.clip(4000 / len(shown), 3, 20))
    axes.scatter(positions[sizes > 0], shown, s=size, color=BLUE, alpha=0.5, linewidths=0)
    if comparison.limit:
        axes.axhline(comparison.limit, color=GREY, linestyle="--", label="limit")
    if first := comparison.first_divergence:
        ring = {"s": 70, "facecolors": "none", "edgecolors": ORANGE, "linewidths": 1.5}
        axes.scatter(first.position, abs(first.b - first.a), label="first divergence", **ring)  # type: ignore[arg-type]
    axes.set(xlabel="position", ylabel="|B - A|, nats", yscale="log")
    axes.set_xlim(left=-0.02 * positions.max())
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def _distribution(axes: Axes, comparison: Result) -> None:
    axes.set_title("Tokens that differ by at least this much")
    measured = {name: gap for name, gap in gaps(comparison).items() if gap}
    if not any(gap.max for gap in measured.values()):
        _empty(axes, "No token differs")
        return
    for name, gap in measured.items():
        sizes = np.maximum(np.sort(gap.sizes[gap.sizes > 0]), SMALLEST)
        shares = np.arange(len(sizes), 0, -1) / len(gap.sizes)
        label = name if gap.max else f"{name}: none"
        marker = "." if len(sizes) < 20 else ""
        axes.step(sizes, shares, color=COLOURS.get(name, PINK), label=label, marker=marker)
    axes.set(xlabel="|difference|, nats", ylabel="share of tokens", xscale="log", yscale="log")


def _hidden_states(axes: Axes, layers: list[LayerGap], replayed: list[LayerGap]) -> None:
    axes.set_title("Hidden states after each layer")
    measured = [gap for gap in layers if gap.hidden_rms is not None]
    if not any(gap.hidden_rms for gap in measured):
        _empty(axes, "Equal to the bit" if measured else "Not traced")
        return
    numbers, largest, rms = np.array([(x.layer, x.hidden_max, x.hidden_rms) for x in measured]).T
    axes.plot(numbers, largest, "o-", color=ORANGE, label="largest")
    axes.plot(numbers, rms, "o-", color=BLUE, label="RMS")
    if replayed_rms := [(x.layer, x.hidden_rms) for x in replayed if x.hidden_rms is not None]:
        axes.plot(*np.array(replayed_rms).T, "o-", color=GREEN, label="RMS, replaying A")
    axes.axhline(HIDDEN_TOLERANCE, color=GREY, linestyle="--", label="limit")
    axes.set_yscale("symlog", linthresh=1e-7, linscale=0.5)  # a log axis could not show 0
    top = max(HIDDEN_TOLERANCE, *largest)
    axes.set(xlabel="layer", ylabel="|B - A| / |A|", ylim=(-5e-8, 4 * top))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _choices(axes: Axes, layers: list[LayerGap]) -> None:
    axes.set_title("Tokens whose choices differ")
    if not any(gap.first_choice for gap in layers):
        _empty(axes, "Every traced choice is the same")
        return
    for kind, shift, colour in zip(CHOICES, (-0.2, 0.2), (GREEN, PINK), strict=True):
        shares = [getattr(gap, kind) or 0 for gap in layers]
        axes.bar([gap.layer + shift for gap in layers], shares, 0.4, color=colour, label=kind)
    axes.set(xlabel="layer")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")


def _empty(axes: Axes, why: str) -> None:
    axes.text(0.5, 0.5, why, color=GREY, ha="center", va="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])
