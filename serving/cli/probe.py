"""Implements `dsv4 probe`."""

import argparse

from dsv4_jax.config.checks import check_integer
from dsv4_jax.config.settings import Settings
from serving.cli import flags

ROW = "{:<40} {:>7} {:>8} {:>12} {:>14}  {}"


def add_probe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    meaning = "the longest prompt (default: 32,769, or 1,025 on a CPU, as far as the model allows)"
    add("--max-prompt-len", type=int, metavar="N", help=meaning)
    meaning = "also compare with another process, which loads the model first (default: on)"
    add("--second-process", action=argparse.BooleanOptionalAction, default=True, help=meaning)
    meaning = "compare a mesh with one device (default: where a second process can run it on one)"
    add("--one-device", action=argparse.BooleanOptionalAction, help=meaning)
    add("--save", metavar="FILE", help="save this engine's reading, for --against")
    add("--against", metavar="FILE", help="compare with a saved reading, such as one device's")
    add("--overwrite", action="store_true", help="let --save replace a file")
    flags.add_settings(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    keywords = flags.settings_from(args)
    Settings(**keywords)  # a bad one is refused before any process starts
    if args.max_prompt_len is not None:
        check_integer("--max-prompt-len", args.max_prompt_len, least=1)
    from dsv4_jax.research.probe import probe

    verdicts: list[str] = []
    names = "second_process", "one_device", "against", "save", "overwrite"
    for finding in probe(keywords, args.max_prompt_len, **{x: getattr(args, x) for x in names}):
        if not verdicts:
            print("Prompt lengths:", *finding.lengths)
            print(ROW.format("Case", "Prompts", "Longest", "Values", "Differing bits", "Result"))
        lengths = finding.lengths
        counts = len(lengths), max(lengths, default=0), finding.values, finding.differing_bits
        row = ROW.format(finding.case, *(f"{count:,}" for count in counts), finding.verdict)
        print(row, flush=True)
        verdicts.append(finding.verdict)
    print(f"{verdicts.count('pass')} of {len(verdicts)} cases pass.")
    if set(verdicts) != {"pass"}:
        raise SystemExit(1)
