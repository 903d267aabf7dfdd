"""Small pretrained models from the Hugging Face hub, for slow tests."""

import functools

import pytest

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.hub import find_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def hub_tokenizer(name):
    try:
        return find_tokenizer(name, None)
    except CheckpointError as error:
        pytest.skip(f"needs {name} from the hub: {error}")
