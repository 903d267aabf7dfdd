"""Implements `dsv4 score`, and the flags that it shares with `dsv4 compare`."""

import argparse
import math
import sys
from typing import Any

from dsv4_jax.config.saving import check_writable
from serving.cli import flags

SOURCES = """A source is a model ("nano", a folder or a hub id), grpc://HOST:PORT, the URL of an
OpenAI-compatible server, transformers:MODEL or functional:MODEL. Options follow commas, as in
nano,dtype=float32 or http://HOST:8000,model=NAME,api_key_file=FILE."""
PROMPTS = "JSON, JSON Lines, CSV, TSV, or text with a prompt on each line; - is standard input"


def add_score(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"--model may be any source. {SOURCES}"
    add = parser.add_argument
    add("prompts", metavar="PROMPTS", help=PROMPTS)
    add("-o", "--output", metavar="FILE", help="for the scores (default: standard output)")
    add("--replay", metavar="FILE", help="traced scores, whose choices are forced")
    add_scoring(parser, repeats=1)
    flags.add_settings(parser)
    parser.set_defaults(run=_run)


def add_scoring(parser: argparse.ArgumentParser, *, repeats: int) -> None:
    add = parser.add_argument
    add("--overwrite", action="store_true", help="replace a file that exists")
    meaning = "by default, the file's name and its first line decide; csv covers TSV"
    add("--prompts-format", choices=("auto", "json", "csv", "text"), default="auto", help=meaning)
    meaning = "the best tokens to list at each position; -1 is all (default: %(default)s)"
    add("--top-logprobs", type=int, default=20, metavar="N", help=meaning)
    meaning = "sends of each prompt; more than one gives a noise floor (default: %(default)s)"
    add("--repeats", type=int, default=repeats, metavar="N", help=meaning)
    add("--trace", action="store_true", help="record each layer's experts, picks and hidden states")
    meaning = "the same without the hidden states, which are large"
    add("--trace-choices", dest="trace", action="store_const", const="choices", help=meaning)


def scoring_from(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords that `score` and `compare` share, with the prompts read in."""
    from dsv4_jax.research.records.files import read_records

    prompts = None if args.prompts is None else read_records(args.prompts, args.prompts_format)
    names = "top_logprobs", "repeats", "trace", "tokenizer"
    return {"prompts": prompts} | {name: getattr(args, name) for name in names}


def _run(args: argparse.Namespace) -> None:
    from dsv4_jax.research import Run, score

    if args.output:
        check_writable(args.output, args.overwrite)
    elif sys.stdout is None:
        raise ValueError("Standard output is closed, so the scores need --output.")
    options, replay = scoring_from(args), args.replay and Run.load(args.replay)
    run = score(*flags.sources_from(args, args.model), replay=replay, **options)
    if args.output:
        run.save(args.output, overwrite=args.overwrite)
    else:
        sys.stdout.writelines(f"{line}\n" for line in run.lines())
    tokens = sum(len(each.logprobs) for each in run.scores)
    mean = math.fsum(value for each in run.scores for value in each.logprobs) / tokens
    print(f"Scored {tokens:,} tokens: mean log-probability {mean:.4f}.", file=sys.stderr)
