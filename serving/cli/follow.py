"""Implements `dsv4 follow`."""

import argparse
import signal

from dsv4_jax.config.settings import Settings


def add_follow(parser: argparse.ArgumentParser) -> None:
    number = {"type": int, "metavar": "N"}
    flags: dict[str, dict] = {
        "--nnodes": number | {"required": True, "help": "all the hosts, as on the leader"},
        "--node-rank": number | {"required": True, "help": "this one's number, from 1"},
        "--master-addr": {"default": Settings.master_addr, "help": "the leader's address"},
        "--master-port": number | {"default": Settings.master_port, "help": "its port"},
    }
    for flag, form in flags.items():
        parser.add_argument(flag, **form)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from dsv4_jax.runtime.hosts import follow

    # Python's own handler would never run: a follower mostly waits inside JAX.
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        follow(args.nnodes, args.node_rank, args.master_addr, args.master_port)
    finally:
        signal.signal(signal.SIGINT, previous)
