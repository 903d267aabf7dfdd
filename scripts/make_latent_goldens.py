"""python -m scripts.make_latent_goldens: remakes tests/goldens/glm and v32 with transformers.

Needs torch and transformers 5.27. tests/goldens/README.md says what the folders hold.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from torch.nn.functional import rms_norm
from transformers import AutoModelForCausalLM

GOLDENS = Path(__file__).parents[1] / "tests" / "goldens"
VOCABULARY, LENGTH, MARGIN = 512, 300, 1e-3
DRAFT_POSITIONS, DRAFT_STEPS = (0, 7, 14, 15, 126, 127, 128, 255, 290), 3

SPECIAL = "<|endoftext|> [MASK] [gMASK] [sMASK] <sop> <eop> <|system|> <|user|> <|assistant|>"
SPECIAL_TOKENS = [*SPECIAL.split(), "<|observation|>"]
ELEMENTS = "think", "tool_call", "tool_response", "arg_key", "arg_value"
TAGS = [f"<{slash}{name}>" for name in ELEMENTS for slash in ("", "/")]
ADDED = [*SPECIAL_TOKENS, *TAGS]
STOPS = "<|endoftext|>", "<|user|>", "<|observation|>"
STOP_IDS = [VOCABULARY - len(ADDED) + ADDED.index(token) for token in STOPS]

SHARED = {
    "attention_bias": False,
    "first_k_dense_replace": 1,
    "hidden_act": "silu",
    "hidden_size": 32,
    "index_head_dim": 24,
    "index_n_heads": 16,
    "index_topk": 16,
    "intermediate_size": 56,
    "kv_lora_rank": 28,
    "max_position_embeddings": 4096,
    "moe_intermediate_size": 16,
    "moe_layer_freq": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 8,
    "num_experts_per_tok": 3,
    "num_key_value_heads": 8,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 20,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "v_head_dim": 12,
    "vocab_size": VOCABULARY,
}
GLM = SHARED | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "dtype": "bfloat16",
    "eos_token_id": STOP_IDS,
    "head_dim": 48,
    "index_share_for_mtp_iteration": True,
    "index_skip_topk_offset": 2,
    "index_topk_freq": 2,
    "index_topk_pattern": None,
    "indexer_rope_interleave": True,
    "model_type": "glm_moe_dsa",
    "moe_router_dtype": "float32",
    "n_group": 1,
    "num_hidden_layers": 5,
    "pad_token_id": STOP_IDS[0],
    "qk_head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_interleave": True,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
    "topk_group": 1,
}
V32 = SHARED | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "bos_token_id": 0,
    "eos_token_id": 1,
    "model_type": "deepseek_v32",
    "n_group": 4,
    "num_hidden_layers": 3,
    "rms_norm_eps": 1e-6,
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 8,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 512,
        "type": "yarn",
    },
    "rope_theta": 10000,
    "topk_group": 2,
    "torch_dtype": "bfloat16",
}

Config = dict[str, Any]
Tensors = dict[str, Tensor]


def layer_shapes(c: Config, layer: int, indexed: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, heads, query = c["hidden_size"], c["num_attention_heads"], c["q_lora_rank"]
    latent, plain, rotary = c["kv_lora_rank"], c["qk_nope_head_dim"], c["qk_rope_head_dim"]
    yield "input_layernorm.weight", (width,)
    yield "post_attention_layernorm.weight", (width,)
    yield "self_attn.q_a_proj.weight", (query, width)
    yield "self_attn.q_a_layernorm.weight", (query,)
    yield "self_attn.q_b_proj.weight", (heads * (plain + rotary), query)
    yield "self_attn.kv_a_proj_with_mqa.weight", (latent + rotary, width)
    yield "self_attn.kv_a_layernorm.weight", (latent,)
    yield "self_attn.kv_b_proj.weight", (heads * (plain + c["v_head_dim"]), latent)
    yield "self_attn.o_proj.weight", (width, heads * c["v_head_dim"])
    if indexed:
        key = c["index_head_dim"]
        yield "self_attn.indexer.wq_b.weight", (c["index_n_heads"] * key, query)
        yield "self_attn.indexer.wk.weight", (key, width)
        yield "self_attn.indexer.k_norm.weight", (key,)
        yield "self_attn.indexer.k_norm.bias", (key,)
        yield "self_attn.indexer.weights_proj.weight", (c["index_n_heads"], width)
    networks, inner = ["mlp"], c["intermediate_size"]
    if layer >= c["first_k_dense_replace"]:
        experts, inner = c["n_routed_experts"], c["moe_intermediate_size"]
        networks = ["mlp.shared_experts", *(f"mlp.experts.{e}" for e in range(experts))]
        yield "mlp.gate.weight", (experts, width)
        yield "mlp.gate.e_score_correction_bias", (experts,)
    for network in networks:
        yield f"{network}.gate_proj.weight", (inner, width)
        yield f"{network}.up_proj.weight", (inner, width)
        yield f"{network}.down_proj.weight", (width, inner)
    if layer == c["num_hidden_layers"]:
        yield "eh_proj.weight", (width, 2 * width)
        yield from ((f"{name}.weight", (width,)) for name in ("enorm", "hnorm", "shared_head.norm"))


def random_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    noise = torch.randn(shape)
    if name.endswith("e_score_correction_bias"):
        return 0.15 * noise
    if len(shape) == 1:
        return (0.25 * noise + name.endswith("weight")).bfloat16()
    # The head gives logits a spread of 2; the experts' weights add up to 2.5.
    gain = 2.0 if name == "lm_head.weight" else 0.6 if "down_proj" in name else 1.0
    return (noise if "embed_tokens" in name else gain * noise / shape[1] ** 0.5).bfloat16()


def random_tensors(config: Config, indexed: set[int]) -> Tensors:
    table = VOCABULARY, config["hidden_size"]
    shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": table[1:]}
    shapes |= {"model.embed_tokens.weight": table, "lm_head.weight": table}
    for layer in range(config["num_hidden_layers"] + 1):
        own = layer_shapes(config, layer, layer in indexed)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own}
    return {name: random_tensor(name, shape) for name, shape in shapes.items()}


def write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def save(folder: Path, config: Config, tensors: Tensors) -> None:
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load(config: Config, tensors: Tensors) -> Any:
    with TemporaryDirectory() as folder:
        save(Path(folder), config, tensors)
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
    assert not any(report.values()), report
    for layer in model.model.layers:
        # transformers fixes these two at 1e-6, where the engines that serve GLM follow the config.
        for norm in layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm:
            norm.variance_epsilon = config["rms_norm_eps"]
    return model


def gap(scores: Tensor, k: int) -> Tensor:
    """How far each row's k-th best score is above the next. Infinite where there is no next."""
    best = torch.nn.functional.pad(scores, (0, k + 1), value=-torch.inf).topk(k + 1).values
    return (best[..., -2] - best[..., -1]).nan_to_num(torch.inf)


def router_gap(router: Any, logits: Tensor) -> Tensor:
    scores = logits.sigmoid() + router.e_score_correction_bias
    grouped = scores.unflatten(-1, (router.num_group, -1))
    groups = grouped.topk(2).values.sum(-1)
    kept = grouped.take_along_dim(groups.topk(router.topk_group).indices[..., None], dim=1)
    return gap(groups, router.topk_group).minimum(gap(kept.flatten(1), router.top_k))


def rising(picks: Tensor) -> Tensor:
    return picks.take_along_dim(picks.where(picks >= 0, LENGTH).argsort(), dim=-1)


@dataclass
class Pass:
    hidden: Tensor  # [T, width], after the final norm
    choices: Tensors
    margins: Tensor  # [T], the narrowest of each row's choices


def run(model: Any, rows: Tensor, last_selecting: int = LENGTH) -> Pass:
    """Rows after `last_selecting` attend to the set that it found."""
    modeling, choices, gaps = sys.modules[type(model).__module__], {}, []
    select = modeling.select_topk_indices

    def selecting(scores: Tensor, k: int) -> Tensor:
        gaps.append(gap(scores[0], k))
        return select(scores, k)

    def picked(indexer: Any, _: Any, picks: Tensor) -> Tensor:
        choices[f"picks_{indexer.layer_idx}"] = rising(picks[0])
        return picks[:, torch.arange(len(rows)).clamp(max=last_selecting)]

    def routed(router: Any, _: Any, output: tuple[Tensor, ...]) -> None:
        gaps.append(router_gap(router, output[0]))
        choices[f"experts_{routers[router]}"] = output[2].sort().values

    layers = model.model.layers
    routers = {x.mlp.gate: i for i, x in enumerate(layers) if hasattr(x.mlp, "gate")}
    indexers = [x.self_attn.indexer for x in layers if x.self_attn.indexer]
    hooks = [router.register_forward_hook(routed) for router in routers]
    hooks += [indexer.register_forward_hook(picked) for indexer in indexers]
    with patch.object(modeling, "select_topk_indices", selecting):
        hidden = model.model(inputs_embeds=rows[None], use_cache=False).last_hidden_state[0]
    for hook in hooks:
        hook.remove()
    return Pass(hidden, choices, torch.stack(gaps).amin(0))


class Oracle:
    """The backbone, and the MTP layer as a model of one layer, since transformers drops it."""

    def __init__(self, config: Config, tensors: Tensors) -> None:
        self.config, prefix = config, f"model.layers.{config['num_hidden_layers']}."
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        self.backbone = load(config, {k: v for k, v in tensors.items() if prefix not in k})
        self.joint = {k: own.pop(f"{k}.weight").float() for k in ("enorm", "hnorm", "eh_proj")}
        outer = {k: v for k, v in tensors.items() if ".layers." not in k}
        outer["model.norm.weight"] = own.pop("shared_head.norm.weight")
        self.head = load(
            config | {"num_hidden_layers": 1, "first_k_dense_replace": 0},
            outer | {f"model.layers.0.{k}": v for k, v in own.items()},
        )
        self.embed, self.logits = self.backbone.model.embed_tokens, self.backbone.lm_head

    def join(self, following: Tensor, hidden: Tensor) -> Tensor:
        parts = {"enorm": self.embed(following), "hnorm": hidden}
        eps = self.config["rms_norm_eps"]
        normed = [rms_norm(x, x.shape[-1:], self.joint[name], eps) for name, x in parts.items()]
        return torch.cat(normed, -1) @ self.joint["eh_proj"].T

    def draft(self, rows: Tensor) -> tuple[Tensor, float]:
        """The greedy drafts' logits after the MTP layer's `rows`, and their narrowest margin."""
        last = len(rows) - 1 if self.config.get("index_share_for_mtp_iteration") else LENGTH
        steps, margins = [], []
        for _ in range(DRAFT_STEPS):
            done = run(self.head, rows, last)
            steps.append(logits := self.logits(done.hidden[-1]))
            margins += [done.margins[-1], gap(logits, 1)]
            rows = torch.cat([rows, self.join(logits.argmax(), done.hidden[-1])[None]])
        return torch.stack(steps), float(min(margins))

    def expected(self, tokens: Tensor) -> tuple[Tensors, Tensor]:
        """The arrays, and for each token the narrowest margin that it is the last to bear on."""
        done = run(self.backbone, self.embed(tokens))
        rows, margins = self.join(tokens[1:], done.hidden[:-1]), done.margins
        margins[1:] = margins[1:].minimum(run(self.head, rows).margins)
        drafts = []
        for position in DRAFT_POSITIONS:
            if margins[: position + 2].min() > MARGIN:  # or else these tokens will be redrawn
                logits, margin = self.draft(rows[: position + 1])
                margins[position + 1] = min(margins[position + 1], margin)
                drafts.append(logits)
        draft_logits = torch.stack(drafts) if drafts else torch.zeros(0, VOCABULARY)
        return done.choices | {
            "token_ids": tokens,
            "logits": self.logits(done.hidden),
            "draft_positions": torch.tensor(DRAFT_POSITIONS),
            "draft_tokens": draft_logits.argmax(-1),
            "draft_logits": draft_logits,
        }, margins


def make(folder: Path, config: Config, indexed: set[int]) -> None:
    torch.manual_seed(0)
    tensors = random_tensors(config, indexed)
    save(folder, config, tensors)
    oracle, tokens = Oracle(config, tensors), torch.randint(VOCABULARY, (LENGTH,))
    while True:
        arrays, margins = oracle.expected(tokens)
        if not (narrow := margins <= MARGIN).any():
            break
        tokens[narrow] = torch.randint(VOCABULARY, (int(narrow.sum()),))
    stored = {k: (v if v.is_floating_point() else v.int()).numpy() for k, v in arrays.items()}
    np.savez_compressed(folder / "expected.npz", **stored)
    print(f"{folder.name}: margin {margins.min():.2g}, logit spread {arrays['logits'].std():.2f}")


def make_tokenizer(folder: Path) -> None:
    """Bytes, pairs of common letters, then GLM's added tokens. Its tags are not special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = product("Ġetaoinshrdlucmw", "etaoinshrdlucmw")
    merges = list(islice(pairs, VOCABULARY - len(alphabet) - len(ADDED)))
    pieces = [*alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", {"eos_token": STOPS[0], "pad_token": STOPS[0]})
    sampling = {"eos_token_id": STOP_IDS, "temperature": 1.0, "top_p": 0.95}
    write_json(folder / "generation_config.json", sampling | {"pad_token_id": STOP_IDS[0]})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    make(GOLDENS / "glm", GLM, indexed={0, 1, 3, 5})
    make(GOLDENS / "v32", V32, indexed={0, 1, 2, 3})
    make_tokenizer(GOLDENS / "glm")
