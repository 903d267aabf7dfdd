"""The first master weights of the backbone and its MTP head, and the models that run them."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dsv4_jax import functional
from dsv4_jax.checkpoint.files import CONFIG_FILE
from dsv4_jax.checkpoint.masters.params import Formats, Masters
from dsv4_jax.checkpoint.writer import write_json
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families.registry import describe_params, parse_config
from dsv4_jax.families.tensors.spec import Form, ParamSpec, by_name, map_specs
from pallas_kernels.formats.weights import Plain
from scripts.train_nano.architecture import HUB_CONFIG


def initial_weights(rng: np.random.Generator) -> Masters:
    def initial(spec: ParamSpec) -> np.ndarray | Plain:
        match spec.form:
            case Form.FLOATS:
                return np.full(spec.shape, spec.mean, np.float32)
            case Form.EXPERT_IDS:
                *rows, chosen = spec.shape
                return rng.random((*rows, spec.count)).argsort()[..., :chosen].astype(np.int32)
            case Form.EMBEDDING:
                spread = 1.0
            case Form.SPLIT:  # so that the streams start out nearly as one plain residual
                spread = 0.1 * spec.shape[-1] ** -0.5
            case _:
                spread = spec.spread * spec.shape[-1] ** -0.5
        return Plain(spread * rng.standard_normal(spec.shape, np.float32))

    config = parse_config(HUB_CONFIG, speculation=Speculation("mtp", 1))
    description = describe_params(config)
    specs, params = by_name(description), map_specs(initial, description)
    values = by_name(description, params)
    tables = {name: values[name] for name, spec in specs.items() if spec.form is Form.EXPERT_IDS}
    storages = {name: spec.released for name, spec in specs.items()}
    return jax.device_put(Masters.of(params, Formats(config, storages, {}, tables)))


def backbone_model(**overrides: Any) -> functional.Model:
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, CONFIG_FILE), HUB_CONFIG | overrides)
        return functional.load(folder, load_format="dummy")[0]


def backbone_weights(model: functional.Model, weights: Masters) -> Masters:
    return weights.replace(draft=None, formats=replace(weights.formats, config=model.config))
