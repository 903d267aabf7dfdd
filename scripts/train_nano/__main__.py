"""python -m scripts.train_nano: trains the tokenizer and the model, and writes the checkpoint."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.families.registry import parse_config
from scripts.train_nano import data, network, storage, training
from scripts.train_nano.architecture import HUB_CONFIG
from scripts.train_nano.tokenizer import train_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description="Train nano, the embedded test model.")
    parser.add_argument("--output", type=Path, default=Path("dsv4_jax/nano"))
    parser.add_argument("--seconds", type=float, default=180, help="for compiling and training")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds

    config = parse_config(HUB_CONFIG)
    description = network.describe(config)
    tokenizer = train_tokenizer(config.vocab_size)
    # A process that has started JAX cannot safely fork.
    context, cores = multiprocessing.get_context("spawn"), os.cpu_count() or 1
    with ProcessPoolExecutor(max(1, cores - 4), context) as workers:
        short = data.batches(workers, tokenizer, training.SHORT)
        long = data.batches(workers, tokenizer, training.LONG)
        print(f"Compiling for {jax.devices()[0].device_kind}.", flush=True)
        weights = network.initial_weights(description, np.random.default_rng(0))
        weights = training.train(config, weights, short, long, deadline)
    write_checkpoint(options.output, HUB_CONFIG, storage.released(description, weights))
    (options.output / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
