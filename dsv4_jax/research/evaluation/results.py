"""Holds, saves and compares marked replies. Every version of the file must go on loading."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, get_type_hints

from dsv4_jax.config.checks import error_context
from dsv4_jax.config.saving import File, write_lines
from dsv4_jax.research.records.files import read_records, stored_fields
from dsv4_jax.research.tables import as_lines, share

FORMAT, VERSION = "dsv4-eval", 1
METRICS = "strict", "flexible"
Z_95 = 1.959964


class Marked(NamedTuple):
    """Holds a reply, the answers that were found in it, and whether each is right."""

    question: str
    answer: str
    reply: str
    truncated: bool
    strict_answer: str | None  # what was found in the reply
    flexible_answer: str | None
    strict: bool  # whether that is right
    flexible: bool


class Paired(NamedTuple):
    """Holds the indices of the problems that only the new run, or only the baseline, got right."""

    gains: list[int]
    losses: list[int]

    @property
    def p_value(self) -> float:
        """Returns McNemar's exact two-sided p-value for gains and losses being equally likely."""
        changes, fewer = len(self.gains) + len(self.losses), min(map(len, self))
        return min(1.0, 2 * sum(math.comb(changes, k) for k in range(fewer + 1)) / 2**changes)


@dataclass(repr=False)
class Evaluation:
    """Holds one source's marked replies. It prints as a table of accuracies."""

    name: str
    setup: str  # how the problems were asked
    marked: list[Marked]
    lm_eval: bool = False  # whether they were asked and marked by lm-eval's rules

    def accuracy(self, metric: str = "strict") -> float:
        return sum(self._marks(metric)) / len(self.marked)

    def against(self, baseline: "Evaluation", metric: str = "strict") -> Paired:
        """Pairs this run's marks with those of `baseline`, which must have the same problems."""
        baseline.check_asks([(each.question, each.answer) for each in self.marked], self.lm_eval)
        pairs = list(enumerate(zip(self._marks(metric), baseline._marks(metric), strict=True)))
        gains = [index for index, (ours, theirs) in pairs if ours > theirs]
        return Paired(gains, [index for index, (ours, theirs) in pairs if ours < theirs])

    def check_asks(self, problems: list[tuple[str, str]], lm_eval: bool) -> None:
        """Checks that another run has the same questions and answers, and the same rules."""
        if lm_eval != self.lm_eval:
            raise ValueError(f"Only one of {self.name} and the other run has lm-eval's rules.")
        if len(problems) != len(self.marked):
            counts = f"{len(self.marked)} problems, and the other run {len(problems)}"
            raise ValueError(f"{self.name} has {counts}. Pairs need the same problems.")
        for index, (marked, other) in enumerate(zip(self.marked, problems, strict=True)):
            if (marked.question, marked.answer) != other:
                raise ValueError(f"Problem {index} of {self.name} is not that of the other run.")

    def save(self, file: File, *, overwrite: bool = False) -> None:
        head = {"format": FORMAT, "version": VERSION, "source": self.name, "setup": self.setup}
        head["lm_eval"] = self.lm_eval
        write_lines(file, (json.dumps(head | each._asdict()) for each in self.marked), overwrite)

    @classmethod
    def load(cls, file: File) -> Self:
        records, marked = read_records(file, "json"), []
        for record in records:
            with error_context(record.where):
                fields = stored_fields(record, FORMAT, VERSION)
                for name, kind in get_type_hints(Marked).items():
                    if not isinstance(fields.get(name), kind):
                        raise ValueError(f"A marked reply's {name} is missing, or of another type.")
            marked.append(Marked._make(map(fields.get, Marked._fields)))
        head = {"source": "unknown", "setup": "unknown"} | records[0].value
        name = f"{Path(file).name} ({head['source']})"
        return cls(name, head["setup"], marked, head.get("lm_eval") is True)

    def __repr__(self) -> str:
        table, count = [["", "Right", "Accuracy", "95% interval"]], len(self.marked)
        for metric in METRICS:
            right = sum(self._marks(metric))
            interval = "{:.1%} to {:.1%}".format(*wilson_interval(right, count))
            accuracy = share(right / count)
            table.append([metric.capitalize(), f"{right} of {count}", accuracy, interval])
        cut = sum(each.truncated for each in self.marked)
        note = f"\n{cut} of the replies were cut off at the most tokens." * bool(cut)
        rules = ", by the rules of lm-eval's gsm8k" * self.lm_eval
        return f"{self.name}: {self.setup}{rules}\n{as_lines(table)}{note}"

    def _marks(self, metric: str) -> list[bool]:
        if metric not in METRICS:
            raise ValueError(f"metric must be one of {', '.join(METRICS)}; got {metric!r}.")
        return [getattr(each, metric) for each in self.marked]


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """Returns the 95% Wilson score interval for `right` successes in `count` trials."""
    spread = Z_95 * math.sqrt(right * (count - right) / count + Z_95**2 / 4)
    low, high = ((right + Z_95**2 / 2 + side) / (count + Z_95**2) for side in (-spread, spread))
    return max(low, 0), min(high, 1)
