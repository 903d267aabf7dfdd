"""python -m scripts.grpo_lora: the task of scripts/grpo.py, learnt by a LoRA adapter alone."""

import argparse
from random import Random

import jax
import jax.numpy as jnp
import optax

from dsv4_jax import LLM, functional
from scripts.grpo import GROUP, PROMPTS, as_batch, roll_out

RANK, OPTIMIZER = 8, optax.adam(1e-3)


@jax.jit
def learn(model, base, adapter, state, tokens, sampled, advantages):
    def loss(adapter):
        logprobs = functional.token_logprobs(model, base, tokens, adapter=adapter)
        gaps = jnp.where(jnp.isnan(sampled), 0, logprobs - sampled)
        return -(jnp.exp(gaps) * advantages[:, None]).mean(), abs(gaps).max()

    slopes, gap = jax.grad(loss, has_aux=True)(adapter)
    updates, state = OPTIMIZER.update(slopes, state)
    return optax.apply_updates(adapter, updates), state, gap


def grpo(llm, steps, seed):
    """Returns the largest gap between trainer and sampler, and the reward before and after."""
    model, base = functional.frozen(llm)
    adapter = functional.init_adapter(model, r=RANK, lora_alpha=RANK, seed=seed)
    rng, state, gaps = Random(seed), OPTIMIZER.init(adapter), []
    # A step returns them on the engine's mesh, and would compile again if they started elsewhere.
    adapter, state = jax.device_put((adapter, state), jax.NamedSharding(model.mesh, jax.P()))
    before = roll_out(llm, Random("held out"), 64, 1, adapter)[1].mean()
    for _ in range(steps):
        outputs, rewards = roll_out(llm, rng, PROMPTS, GROUP, adapter)
        advantages = (rewards.T - rewards.mean(1)) / (rewards.std(1) + 1e-6)
        batch = *as_batch(outputs), advantages.T.ravel()
        adapter, state, gap = learn(model, base, adapter, state, *batch)
        gaps.append(float(gap))
    return max(gaps), before, roll_out(llm, Random("held out"), 64, 1, adapter)[1].mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"model": "nano", "steps": 50, "seed": 0}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    args = parser.parse_args()
    sizes = {"max_model_len": 128, "max_num_seqs": 16, "max_num_batched_tokens": 64}
    gap, before, after = grpo(LLM(args.model, enable_lora=True, **sizes), args.steps, args.seed)
    print(f"held-out reward {before:.2f} to {after:.2f}, largest gap {gap:.3g}")
