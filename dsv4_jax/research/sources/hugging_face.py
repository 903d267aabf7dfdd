"""Makes Hugging Face transformers a source. Hooks on its modules trace and replay."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from dsv4_jax.config.checks import error_context
from dsv4_jax.outputs import Trace, TraceLevel
from dsv4_jax.research.sources.arrays import Forward, LogitsSource, check_ids
from dsv4_jax.research.sources.source import Reply

DTYPES = "float32", "bfloat16"
LATENT = "deepseek_v32", "glm_moe_dsa"
TRACEABLE = "deepseek_v4", *LATENT, "deepseek_v2", "qwen3_moe", "qwen3", "llama"


def model_folder(model: str) -> str:
    from dsv4_jax.checkpoint.opening import NANO_FOLDER

    return str(NANO_FOLDER) if model == "nano" else os.path.expanduser(model)


class Transformers(LogitsSource):
    """Runs a model in transformers. Weights are dequantised, so it rounds only to `dtype`."""

    def __init__(
        self, model: str | os.PathLike[str] = "nano", *, dtype: str = "float32", device: str = "cpu"
    ) -> None:
        if dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}.")
        self.check_installed()
        self.name = f"transformers:{model},dtype={dtype}"
        self.location = model_folder(os.fspath(model))
        faults = AssertionError, OSError, RuntimeError  # torch's, for a bad device
        with error_context(f"transformers cannot load {model}", *faults):
            self.model = _load(self.location, dtype, device)

    @staticmethod
    def check_installed() -> None:
        if not all(map(importlib.util.find_spec, ["accelerate", "torch", "transformers"])):
            raise ValueError('It needs an extra. In the checkout: pip install ".[transformers]"')

    def _run(self, ids: list[int], start: int, level: TraceLevel, replay: Trace | None) -> Forward:
        import torch

        inputs, recorded = self._tensor(ids)[:, :-1], Trace()
        with torch.inference_mode(), ExitStack() as hooks:
            if level or replay:
                forced = self._checked(len(ids) - 1, replay or Trace())
                for index, module, hook in self._hooks(level):
                    bound = partial(hook, index, forced, recorded)
                    hooks.enter_context(module.register_forward_hook(bound))
            logits = self.model(inputs, use_cache=False).logits[0, start - 1 :]
        return _numpy(logits), recorded

    def complete(self, prompts: list[list[int]], limit: int, stop: Sequence[str]) -> list[Reply]:
        """Decodes a reply of up to `limit` tokens to each prompt, greedily."""
        from transformers import PreTrainedTokenizerFast

        tokenizer = PreTrainedTokenizerFast.from_pretrained(self.location)
        ends = np.ravel(self.model.generation_config.eos_token_id).tolist()
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}

        def one(prompt: list[int]) -> Reply:
            def text(ids: Any) -> str:
                return tokenizer.decode(ids[0, len(prompt) :], skip_special_tokens=True)

            def stopped(ids: Any, *_: Any, **__: Any) -> Any:
                return ids.new_tensor([any(string in text(ids) for string in stop)]).bool()

            ids = self._tensor(prompt)
            options = greedy | {"max_new_tokens": limit, "stopping_criteria": [stopped]}
            ids = self.model.generate(ids, attention_mask=ids.new_ones(ids.shape), **options)
            reply, ended = text(ids), ids[0, -1].item() in ends or stopped(ids).item()
            for string in stop:
                reply = reply.partition(string)[0]
            return Reply(reply, not ended)

        return [one(prompt) for prompt in prompts]

    def _tensor(self, tokens: Sequence[int]) -> Any:
        import torch

        check_ids(tokens, self.model.config.vocab_size)
        if len(tokens) > (most := getattr(self.model.config, "max_position_embeddings", np.inf)):
            raise ValueError(f"It has {len(tokens)} tokens, and the model {most} positions.")
        return torch.tensor([list(map(int, tokens))], device=self.model.device)

    def _hooks(self, level: TraceLevel) -> Iterator[tuple[int, Any, Any]]:
        """Yields the layer's index, the module and its hook, for each module that is traced."""
        for index, layer in enumerate(self.model.model.layers):
            if router := getattr(layer.mlp, "gate", None):
                yield index, router, _on_router
            holder = getattr(layer.self_attn, "compressor", layer.self_attn)
            if indexer := getattr(holder, "indexer", None):
                yield index, indexer, _on_indexer
            if level is True:
                yield index, layer, _on_layer

    def _checked(self, rows: int, replay: Trace) -> Trace:
        from dsv4_jax.checkpoint.opening import open_checkpoint
        from dsv4_jax.model.replay import checked_experts, checked_picks

        if (kind := self.model.config.model_type) not in TRACEABLE:
            raise ValueError(f"Only {', '.join(TRACEABLE)} can be traced, and this is {kind}.")
        config = open_checkpoint(self.location).config
        experts = checked_experts(config, rows, replay.experts)
        return Trace(experts, checked_picks(config, rows, replay.picks))


def _load(location: str, dtype: str, device: str) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(location)
    if quantization := getattr(config, "quantization_config", None):
        quantization["dequantize"] = True  # its FP8 kernels need a GPU, and a download
    options = {"config": config, "dtype": getattr(torch, dtype), "device_map": device}
    if config.model_type in TRACEABLE:
        options["experts_implementation"] = "eager"
    model, report = AutoModelForCausalLM.from_pretrained(
        location, output_loading_info=True, **options
    )
    if missing := report["missing_keys"]:  # transformers would fill these at random
        raise ValueError(f"transformers finds no {sorted(missing)[0]} in {location}.")
    for layer in model.model.layers if config.model_type in LATENT else ():
        # transformers fixes these epsilons at 1e-6, but serving engines follow the config.
        for norm in layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm:
            norm.variance_epsilon = config.rms_norm_eps
    return model.float() if dtype == "float32" else model  # it leaves some weights in bfloat16


def _on_router(layer: int, forced: Trace, recorded: Trace, router: Any, _: Any, out: Any) -> Any:
    """Replays and records a router's top-k experts."""
    logits, weights, experts = out
    if layer in forced.experts:
        replayed = experts.new_tensor(forced.experts[layer])
        experts = replayed.where(replayed >= 0, experts)
        weights = _routing_weights(router, logits, experts).to(weights.dtype)
    recorded.experts[layer] = _numpy(experts).astype(np.int32)
    return logits, weights, experts


def _routing_weights(router: Any, logits: Any, experts: Any) -> Any:
    """Weighs replayed experts as the router weighs those that it chooses."""
    if hasattr(router, "score_fn"):
        scores, normalize = router.score_fn(logits), True
    elif hasattr(router, "e_score_correction_bias"):
        scores, normalize = logits.sigmoid(), True
    else:
        scores, normalize = logits.float().softmax(-1), getattr(router, "norm_topk_prob", False)
    weights = scores.gather(1, experts)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * getattr(router, "routed_scaling_factor", 1)


def _on_indexer(layer: int, forced: Trace, recorded: Trace, module: Any, _: Any, picks: Any) -> Any:
    """Replays and records an indexer's `picks`: [1, T, min(entries, top_k)], best first."""
    width = picks.shape[2]
    if layer in forced.picks:
        replayed = picks.new_tensor(forced.picks[layer][None, :, :width])
        picks = replayed.where(replayed[..., :1] >= 0, picks)
    ascending = np.sort(_numpy(picks[0]).astype(np.uint32), axis=1).view(np.int32)  # -1 goes last
    padding = (0, 0), (0, module.index_topk - width)
    recorded.picks[layer] = np.pad(ascending, padding, constant_values=-1)
    return picks


def _on_layer(layer: int, _: Trace, recorded: Trace, module: Any, inputs: Any, out: Any) -> Any:
    (streams,) = out[0] if isinstance(out, tuple) else out  # GLM's layers also hand on their picks
    recorded.hidden_states[layer] = _numpy(streams).reshape(len(streams), -1, streams.shape[-1])


def _numpy(tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
