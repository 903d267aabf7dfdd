"""Sets up an engine and a trainer of one random model, for the benchmark and the GPU's test."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dsv4_jax import functional
from dsv4_jax.checkpoint.masters.params import Masters
from dsv4_jax.llm import LLM
from dsv4_jax.sampling.params import SamplingParams


class Rig:
    """Holds an engine and a trainer of the same random model, on one GPU."""

    def __init__(self, preset: str, cut: dict[str, int], tokens: int) -> None:
        source: dict[str, Any] = {"load_format": "dummy", "hf_overrides": cut}
        self.llm = LLM(
            preset,
            max_model_len=tokens + 1,
            max_num_seqs=1,
            max_num_batched_tokens=tokens,
            num_gpu_blocks_override=tokens // 64,
            enable_prefix_caching=False,
            precompile=False,
            **source,
        )
        self.model, self.params = functional.load(preset, **source)
        self.tokens = np.random.default_rng(0).integers(self.model.config.vocab_size, size=tokens)
        lowered = jax.jit(jax.grad(self._loss, has_aux=True)).lower(self.params, self.tokens)
        with ThreadPoolExecutor(1) as compiler:
            compiling = compiler.submit(lowered.compile)
            self.prefill()
        self._gradient = compiling.result()

    def prefill(self) -> None:
        self.llm.generate([self.tokens.tolist()], SamplingParams(max_tokens=1), use_tqdm=False)

    def gradient(self) -> tuple[Masters, Array]:
        """Returns the gradient of the mean surprise, and each token's log-probability."""
        return jax.block_until_ready(self._gradient(self.params, self.tokens))

    def train(self) -> tuple[np.ndarray, np.ndarray]:
        """Takes a step, updates the engine, and returns both sides' scores from before that."""
        ids = self.tokens.tolist()
        (score,) = self.llm.score([ids[:1]], [ids[1:]], use_tqdm=False)
        slopes, logprobs = self.gradient()
        self.params = _descend(self.params, slopes)
        del slopes
        self.llm.update_weights(self.params)
        return score.logprobs, np.asarray(logprobs)

    def _loss(self, params: Masters, tokens: Array) -> tuple[Array, Array]:
        logprobs = functional.token_logprobs(self.model, params, tokens)
        return -logprobs.mean(), logprobs


@jax.jit(donate_argnums=0)
def _descend(params: Masters, slopes: Masters) -> Masters:
    """Takes a step that changes some weights of every format. FP4 needs a longer one."""

    def step(x: Array, slope: Array) -> Array:
        return x - (2e-3 if x.ndim == 4 else 2e-4) * jnp.sign(slope)

    return jax.tree.map(step, params, slopes)
