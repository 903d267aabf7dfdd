"""Implements `dsv4 convert`."""

import argparse

from dsv4_jax.config.checks import check_integer
from serving.cli.flags import add_named_settings

OPENING = "revision", "load_format", "hf_overrides", "seed"  # the settings that choose the weights


def add_convert(parser: argparse.ArgumentParser) -> None:
    output = parser.add_mutually_exclusive_group(required=True)
    output.add_argument("folder", nargs="?", metavar="OUTPUT", help="a new or empty folder")
    output.add_argument("--output", metavar="DIR", help="the same, as a flag")
    add_named_settings(parser, "model", *OPENING)
    parser.add_argument("--tokenizer", help="a tokenizer to store in place of the model's own")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    # These import JAX, which `--help` should not wait for.
    from dsv4_jax.checkpoint.converted.conversion import convert
    from dsv4_jax.checkpoint.hub import find_tokenizer
    from dsv4_jax.checkpoint.opening import open_checkpoint

    if not (output := args.folder or args.output):
        raise ValueError("The output's name is empty.")
    check_integer("seed", args.seed, least=0)
    source = open_checkpoint(args.model, **{name: getattr(args, name) for name in OPENING})
    # Looked up by itself, the model's name would give the default branch and not the revision.
    named = None if args.tokenizer == args.model else args.tokenizer
    tokenizer = find_tokenizer(named, source.folder)
    convert(source, output, tokenizer=tokenizer.path if tokenizer else None)
    print(f"Wrote {output}")
