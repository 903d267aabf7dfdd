"""Scores the same tokens on two sides, and says whether and where they differ."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dsv4_jax.config.checks import check_number
from dsv4_jax.config.saving import File, write_lines
from dsv4_jax.outputs import TraceLevel
from dsv4_jax.research.arithmetic import check_precision
from dsv4_jax.research.comparison import summary
from dsv4_jax.research.comparison.result import Result
from dsv4_jax.research.runs import Run
from dsv4_jax.research.samples import Prompts, Sample, default_prompts, read_samples, spelt
from dsv4_jax.research.scoring import Sender, check_options, traces_of
from dsv4_jax.research.sources.names import as_source, is_saved, reserve_devices
from dsv4_jax.research.sources.source import Source
from dsv4_jax.research.sources.vocabulary import Vocabulary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison(Result):
    """Presents a `Result`: it prints as a table, and can be plotted or saved as a report."""

    def plot(self) -> "Figure":
        from dsv4_jax.research.comparison.plots import plot

        return plot(self)

    def save_report(self, file: File, *, overwrite: bool = False) -> None:
        """Writes the report as one HTML file, which needs no other and runs no script."""
        from dsv4_jax.research.comparison.report import report

        write_lines(file, [report(self)], overwrite)

    def __repr__(self) -> str:
        return summary.as_text(self)


def compare(
    a: Any,
    b: Any,
    prompts: Prompts | None = None,
    *,
    top_logprobs: int = 20,
    repeats: int = 3,
    trace: TraceLevel = False,
    replay: bool = False,
    tolerance: float = 1e-3,
    precision: str | None = None,
    tokenizer: Any = None,
) -> Comparison:
    """Scores `prompts` on the sides `a` and `b`, and compares the log-probabilities.

    Each side is a source, as `score` takes it, a `Run`, or the file of one.

    With `replay`, B is scored once more, with A's experts and picks. `precision` is the coarsest
    to which either side rounds, for sides that do not say.
    """
    check_options(top_logprobs, repeats, trace)
    check_number("tolerance", tolerance, 0, math.inf, "[)")
    check_precision(precision)
    sides = [_side(a), _side(b)]
    if replay and isinstance(sides[1], Run):
        raise ValueError("B replays A's choices, so B cannot be a saved run. Swap the sides.")
    live = [side for side in sides if isinstance(side, Source)]
    reserve_devices(live)
    vocabulary = Vocabulary.of(live, tokenizer)
    samples = _samples(prompts, sides, vocabulary)
    sides = [side.select(samples) if isinstance(side, Run) else side for side in sides]
    level: TraceLevel = trace or ("choices" if replay else False)
    for side in sides:
        if level and isinstance(side, Run) and not all(each.trace for each in side.scores):
            raise ValueError(f"{side.name} holds no traces. Score it again with them.")

    def run(side: Run | Source, leader: Run | None) -> tuple[Run, Run | None]:
        if isinstance(side, Run):
            return side, None
        with side.open(bool(level), vocabulary.local) as opened:
            sender = Sender(side, opened, samples, top_logprobs)
            return sender.run(repeats, level), leader and sender.run(1, trace, traces_of(leader))

    first, _ = run(sides[0], None)
    second, replayed = run(sides[1], first if replay else None)
    return Comparison(first, second, replayed, tolerance, precision)


def _side(side: Any) -> Run | Source:
    if isinstance(side, Run):
        return side
    return Run.load(side) if is_saved(side) else as_source(side)


def _samples(
    prompts: Prompts | None, sides: list[Run | Source], vocabulary: Vocabulary
) -> list[Sample]:
    """Returns the samples of `prompts`, or else a saved side's, or else the default ones."""
    saved = [side.samples for side in sides if isinstance(side, Run)]
    if prompts is None and saved:
        samples = saved[0]
    else:
        samples = read_samples(default_prompts() if prompts is None else prompts, vocabulary)
    texts = {sample: sample.pieces for each in saved for sample in each if sample.pieces}
    known = (replace(sample, pieces=sample.pieces or texts.get(sample)) for sample in samples)
    return [spelt(sample, vocabulary) for sample in known]
