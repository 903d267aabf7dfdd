"""Implements `dsv4 follow`."""

import argparse
import signal
from functools import partial

from serving.cli.flags import add_named_settings


def add_follow(parser: argparse.ArgumentParser) -> None:
    add_number = partial(parser.add_argument, type=int, metavar="N", required=True)
    add_number("--nnodes", help="all the hosts, as on the leader")
    add_number("--node-rank", help="this one's number, from 1")
    add_named_settings(parser, "master_addr", "master_port")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from dsv4_jax.runtime.hosts.follower import follow

    # Python's own handler would never run: a follower mostly waits inside JAX.
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        follow(args.nnodes, args.node_rank, args.master_addr, args.master_port)
    finally:
        signal.signal(signal.SIGINT, previous)
