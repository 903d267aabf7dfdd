"""python -m scripts.grpo: teaches nano by GRPO to recall a fact from a text of two sentences."""

import argparse
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

from dsv4_jax import LLM, SamplingParams, functional
from dsv4_jax.research import tasks

PROMPTS, GROUP, REPLY, RATE = 4, 4, 5, 3e-5  # a step's prompts, replies to each, and their tokens


def float32_logprobs(model, params, tokens):
    """Stands for a usual trainer: the same model, in float32 and on unrounded weights."""
    logits = jax.vmap(lambda row: functional.forward(model, params, row).logits)(tokens[:, :-1])
    return -optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


def roll_out(llm, rng, prompts, group, adapter=None):
    """Samples replies. One earns a third for each right word of, say, "The otter sings."."""
    texts = [tasks.facts(rng, 2) for _ in range(prompts)]
    asked = [rng.choice(facts) for facts in texts]
    questions = [
        f"{a.reply} {b.reply} {x.question}" for (a, b), x in zip(texts, asked, strict=True)
    ]
    each = {"n": group, "max_tokens": REPLY, "logprobs": 0}
    sampling = [SamplingParams(seed=rng.getrandbits(31), **each) for _ in questions]
    chats = [[{"role": "user", "content": x}] for x in questions]
    outputs = llm.chat(chats, sampling, use_tqdm=False, lora_request=adapter)
    rewards = [
        [
            sum(map(str.__eq__, reply.text.split(), fact.reply.split())) / 3
            for reply in output.outputs
        ]
        for output, fact in zip(outputs, asked, strict=True)
    ]
    return outputs, np.array(rewards, np.float32)


def as_batch(outputs):
    """Returns the tokens [B, T], and the sampler's log-probabilities [B, T - 1] or else NaN."""
    pairs = [(output.prompt_token_ids, reply) for output in outputs for reply in output.outputs]
    length = -(-(max(len(prompt) for prompt, _ in pairs) + REPLY) // 8) * 8
    tokens = np.zeros((len(pairs), length), np.int32)
    sampled = np.full((len(pairs), length), np.nan, np.float32)
    for row, (prompt, reply) in enumerate(pairs):
        tokens[row, : len(prompt) + len(reply.token_ids)] = prompt + reply.token_ids
        for column, token in enumerate(reply.token_ids):
            sampled[row, len(prompt) + column] = reply.logprobs[column][token].logprob
    return tokens, sampled[:, 1:]


@jax.jit(static_argnames="trainer")
def learn(trainer, model, params, state, tokens, sampled, advantages):
    def loss(params):
        gaps = jnp.where(jnp.isnan(sampled), 0, trainer(model, params, tokens) - sampled)
        return -(jnp.exp(gaps) * advantages[:, None]).mean(), abs(gaps).max()

    slopes, gap = jax.grad(loss, has_aux=True)(params)
    updates, state = optax.adam(RATE).update(slopes, state)
    return optax.apply_updates(params, updates), state, gap


def grpo(llm, model, params, trainer, steps, seed):
    """Returns each step's reward and largest gap, and the held-out reward before and after."""
    count = jax.device_put(np.int32(0), jax.NamedSharding(model.mesh, jax.P()))  # to compile once
    state = optax.tree.set(optax.adam(RATE).init(params), count=count)
    rng, history = Random(seed), []
    llm.update_weights(params)
    before = roll_out(llm, Random("held out"), 64, 1)[1].mean()
    for _ in range(steps):
        outputs, rewards = roll_out(llm, rng, PROMPTS, GROUP)
        advantages = (rewards.T - rewards.mean(1)) / (rewards.std(1) + 1e-6)
        batch = *as_batch(outputs), advantages.T.ravel()
        params, state, gap = learn(trainer, model, params, state, *batch)
        llm.update_weights(params)
        history.append((rewards.mean(), gap))
    return *np.array(history).T, (before, roll_out(llm, Random("held out"), 64, 1)[1].mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"model": "nano", "steps": 50, "seed": 0, "plot": "grpo.png"}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    args, figure = parser.parse_args(), Figure(figsize=(9, 3), layout="constrained")
    llm = LLM(args.model, max_model_len=128, max_num_seqs=16, max_num_batched_tokens=64)
    model, params = functional.load(args.model)
    left, right = figure.subplots(1, 2, subplot_kw={"xlabel": "step"})
    for name, trainer in {"exact": functional.token_logprobs, "float32": float32_logprobs}.items():
        rewards, gaps, (before, after) = grpo(llm, model, params, trainer, args.steps, args.seed)
        print(f"{name}: held-out reward {before:.2f} to {after:.2f}, largest gap {gaps.max():.3g}")
        left.plot(rewards, label=name), right.plot(gaps)
    left.set(ylabel="reward"), right.set(ylabel="largest gap, nats"), left.legend()
    figure.savefig(args.plot)
