"""`Settings` takes what may stand for a built-in type, and names what it refuses."""

import re
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from dsv4_jax.config.settings import Settings


def test_numpy_numbers_paths_tuples_and_mappings_are_taken():
    settings = Settings(
        model=Path("some/folder"),
        max_num_seqs=np.int64(4),
        gpu_memory_utilization=np.float32(0.5),
        kv_tiers=("host:1GiB",),
        speculative_config=MappingProxyType({"method": "mtp"}),
    )
    assert (settings.model, settings.max_num_seqs) == ("some/folder", 4)
    assert settings.speculation.method == "mtp"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": 7}, "model must be a string, got 7."),
        ({"seed": -1}, "seed must be at least 0, got -1."),
        ({"max_num_seqs": True}, "max_num_seqs must be an integer, got True."),
        ({"max_num_seqs": "4"}, "max_num_seqs must be an integer, got '4'."),
        ({"precompile": 1}, "precompile must be True or False, got 1."),
        ({"master_port": 70000}, "master_port must be at most 65535, got 70000."),
        ({"kv_tiers": ["host:1GiB", 5]}, "kv_tiers[1] must be a string, got 5."),
    ],
)
def test_a_refusal_names_the_setting_and_the_cause(keywords, message):
    with pytest.raises(ValueError, match=f"^{re.escape(message)}$"):
        Settings(**keywords)
