"""python -m scripts.train_nano: trains the tokenizer and the model, and writes the checkpoint."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

from dsv4_jax.checkpoint.masters.saving import released_tensors
from dsv4_jax.checkpoint.writer import write_checkpoint
from scripts.train_nano import data, training
from scripts.train_nano.architecture import HUB_CONFIG
from scripts.train_nano.tokenizer import train_tokenizer
from scripts.train_nano.weights import initial_weights


def main() -> None:
    parser = argparse.ArgumentParser(description="Train nano, the embedded test model.")
    parser.add_argument("--output", type=Path, default=Path("dsv4_jax/nano"))
    parser.add_argument("--seconds", type=float, default=420, help="for compiling and training")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds

    tokenizer = train_tokenizer(HUB_CONFIG["vocab_size"])
    # A process that has started JAX cannot safely fork.
    context, cores = multiprocessing.get_context("spawn"), os.cpu_count() or 1
    with ProcessPoolExecutor(max(1, cores - 4), context) as workers:
        short = data.batches(workers, tokenizer, training.SHORT)
        long = data.batches(workers, tokenizer, training.LONG)
        print(f"Compiling for {jax.devices()[0].device_kind}.", flush=True)
        weights = initial_weights(np.random.default_rng(0))
        weights = training.train(weights, short, long, deadline)
    write_checkpoint(options.output, HUB_CONFIG, released_tensors(weights))
    (options.output / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
