"""Implements `dsv4 eval`."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from dsv4_jax.config.checks import check_number
from dsv4_jax.config.saving import check_writable
from serving.cli import flags, score

if TYPE_CHECKING:
    from dsv4_jax.research import Evaluation

METRICS = "strict", "flexible"
MOST_NAMED = 10


def add_eval(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"--model and --baseline may be any source, or saved results. {score.SOURCES}"
    add = parser.add_argument
    add_number = partial(add, type=int, metavar="N")
    add_switch = partial(add, action="store_true")
    meaning = "a file of questions and answers, or a task: sums (the default) or recall"
    add("problems", nargs="?", metavar="PROBLEMS", help=meaning)
    add("-o", "--output", metavar="FILE", help="for the marked replies")
    add_number("--limit", help="the first N problems (a task's default: 100)")
    add_number("--num-fewshot", help="worked examples (default: up to 5)")
    add("--fewshot", metavar="FILE", help="where they come from (default: the other problems)")
    add_switch("--chat", help="ask as a conversation, and not as plain text")
    add_switch("--thinking", help="the same, in thinking mode")
    add_switch("--lm-eval", help="ask and mark as lm-eval's gsm8k task does")
    add_number("--max-tokens", help="of a reply (default: 256, or 16384 with --thinking)")
    add("--baseline", metavar="SOURCE", help="another run, to pair with problem by problem")
    add_switch("--overwrite", help="replace an output that exists")
    gate = parser.add_argument_group("thresholds", "Past one, the exit status is 1.").add_argument
    gate("--min-accuracy", type=float, default=0, metavar="SHARE", help="from 0 to 1")
    meaning = "losses to the baseline are significant below this p-value (default: 0.05)"
    gate("--alpha", type=float, default=0.05, help=meaning)
    gate("--metric", choices=METRICS, default="strict", help="that counts (default: strict)")
    flags.add_settings(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    check_number("--min-accuracy", args.min_accuracy, 0, 1)
    check_number("--alpha", args.alpha, 0, 1)
    if args.output:
        check_writable(args.output, args.overwrite)
    runs, failures = _evaluations(args), []
    run = next(runs)
    try:  # saved first, since printing fails or blocks if nothing reads standard output
        if args.output:
            run.save(args.output, overwrite=args.overwrite)
    finally:
        print(run, flush=True)
    if (accuracy := run.accuracy(args.metric)) < args.min_accuracy:
        failures.append(f"accuracy is {accuracy:.4g}, below --min-accuracy {args.min_accuracy:g}.")
    for baseline in runs:
        print(f"\nThe baseline, {baseline}\n\n{_changes(run, baseline, args.metric)}")
        paired = run.against(baseline, args.metric)
        if len(paired.losses) > len(paired.gains) and paired.p_value < args.alpha:
            failures.append(f"it is worse than the baseline, with p = {paired.p_value:.2g}.")
    for failure in failures:
        print(f"FAIL: {args.metric}: {failure}")
    if failures:
        raise SystemExit(1)


def _evaluations(args: argparse.Namespace) -> Iterator["Evaluation"]:
    """Yields the model's evaluation, then any baseline's. Both are checked before either runs."""
    from dsv4_jax.research.evaluation import Evaluation, Exam, ask
    from dsv4_jax.research.sources.names import reserve_devices
    from dsv4_jax.research.sources.source import Source
    from dsv4_jax.research.sources.vocabulary import Vocabulary

    named = flags.sources_from(args, args.model, *filter(None, [args.baseline]))
    sides = [side if isinstance(side, Source) else Evaluation.load(side) for side in named]
    live = [side for side in sides if isinstance(side, Source)]
    if not (live or args.problems or args.limit):
        if args.lm_eval and not all(getattr(side, "lm_eval", False) for side in sides):
            raise ValueError("Saved results keep their marks. --lm-eval needs a new run.")
        yield from (side for side in sides if isinstance(side, Evaluation))
        return
    forms = {"chat": args.chat, "thinking": args.thinking, "lm_eval": args.lm_eval}
    exam = Exam.of(args.problems or "sums", args.fewshot, args.num_fewshot, args.limit, **forms)
    for saved in (side for side in sides if isinstance(side, Evaluation)):
        saved.check_asks([(each.question, each.answer) for each in exam.problems], exam.lm_eval)
    reserve_devices(live)
    vocabulary = Vocabulary.of(live, args.tokenizer)
    for side in sides:
        yield ask(exam, side, vocabulary, args.max_tokens) if isinstance(side, Source) else side


def _changes(run: "Evaluation", baseline: "Evaluation", metric: str) -> str:
    """Describes the problems that `run` gained and lost against `baseline`."""
    from dsv4_jax.research.tables import as_lines

    table = [["Against the baseline", "Gains", "Losses", "p-value"]]
    for name in METRICS:
        gains, losses = paired = run.against(baseline, name)
        counts = str(len(gains)), str(len(losses))
        table.append([name.capitalize(), *counts, f"{paired.p_value:.2g}"])
    pairs = zip(run.marked, baseline.marked, strict=True)
    reworded = sum(ours.reply != theirs.reply for ours, theirs in pairs)
    lines = [as_lines(table), f"{reworded} of the {len(run.marked)} replies differ in their text."]
    for index in run.against(baseline, metric).losses[:MOST_NAMED]:
        lost = run.marked[index]
        question, found = lost.question[-60:], getattr(lost, f"{metric}_answer")
        lines.append(f"Lost problem {index}, {question!r}: {found!r} for {lost.answer!r}")
    return "\n".join(lines)
