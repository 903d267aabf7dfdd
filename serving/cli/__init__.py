"""Implements the `dsv4` command."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from absl import logging

from serving.cli import bench, compare, convert, evaluate, follow, plan, probe, score, serve, talk
from serving.cli.launch_line import Parser
from serving.cli.signals import unwinding_on_termination

# By name: a summary, and a function that adds the command's flags and sets `run` as a default.
# `run` takes the parsed arguments, and raises ValueError on bad input.
COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "generate": ("Answer one prompt.", talk.add_generate),
    "chat": ("Hold a conversation, a line a turn.", talk.add_chat),
    "serve": ("Serve a model over HTTP and gRPC.", serve.add_serve),
    "score": ("Save the log-probabilities of a file's prompts.", score.add_score),
    "compare": ("Find whether, and where, two runs part.", compare.add_compare),
    "eval": ("Mark a model's answers, alone or against a baseline.", evaluate.add_eval),
    "convert": ("Pack a model into an Orbax checkpoint.", convert.add_convert),
    "probe": ("Check that no bit of a log-probability moves.", probe.add_probe),
    "plan": ("Say what a model needs of a mesh, allocating nothing.", plan.add_plan),
    "follow": ("Lend this host's devices to a model that another one leads.", follow.add_follow),
    "bench": ("Time the kernels, the whole model or the server.", bench.add_bench),
}
# These have partial files to remove when they are told to stop. `serve` drains by itself.
WRITE_FILES = "score", "compare", "eval", "convert", "probe", "bench"


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="dsv4", description="Run DeepSeek-V4 in JAX.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (summary, add_flags) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        meaning = "log the kernels and limits chosen"
        command.add_argument("-v", "--verbose", action="store_true", help=meaning)
        command.set_defaults(writes_files=name in WRITE_FILES)
        add_flags(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a `dsv4` command line, and returns its exit status."""
    args = build_parser().parse_args(argv)
    logging.set_verbosity(logging.INFO if args.verbose else logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a token may be beyond a terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # None if it was closed
    if isinstance(sys.stdin, io.TextIOWrapper):  # whatever the locale, `decode_text` decides
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape", newline="\n")
    try:
        with unwinding_on_termination() if args.writes_files else nullcontext():
            args.run(args)
        print(end="", flush=True)  # so that a closed pipe is met here, and not at exit
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # as after `| head`; Python would fail again, flushing at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, FloatingPointError, MemoryError, ConnectionError) as error:
        print(f"dsv4: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    return 0
