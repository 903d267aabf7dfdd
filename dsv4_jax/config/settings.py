"""Defines the keywords of `LLM`, which are also the `dsv4` command's flags. Names are vLLM's."""

# ruff: noqa: RUF009  (the calls among the defaults all return `dataclasses.field`)

import math
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from dsv4_jax.config.checks import check, check_address, check_number
from dsv4_jax.config.kv_transfer import NEEDS_A_TIER, read_role
from dsv4_jax.config.lora import AdapterRoom
from dsv4_jax.config.speculation import Speculation, read_speculation
from dsv4_jax.config.text_files import decode_text

_QUANTIZATIONS = "fp8", "deepseek_v4_fp8", "modelopt", "modelopt_fp4", "modelopt_mixed"


def _setting(default: Any, meaning: str, *, choices: Any = None, least: int = 1) -> Any:
    """Declares a setting. `least` is the smallest value that an integer may have."""
    return field(default=default, metadata={"help": meaning, "choices": choices, "least": least})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds and checks the engine's settings. A limit left at None is chosen for the device."""

    model: str = _setting("nano", '"nano", a checkpoint folder, a hub id or a preset')
    tokenizer: str | None = _setting(
        None, "a tokenizer.json, its folder or a hub id; by default the checkpoint's own"
    )
    revision: str | None = _setting(
        None, "a branch, tag or commit of a hub id, for its config, weights and tokenizer"
    )
    chat_template: str | None = _setting(
        None, "a Jinja template's file or its text, to use in place of the model's chat format"
    )
    generation_config: str = _setting(
        "auto",
        "where the defaults for sampling come from: auto is the model's generation_config.json, "
        "vllm is none, and anything else is a folder with such a file",
    )
    override_generation_config: dict[str, Any] | None = _setting(
        None, 'values that replace those defaults, as in {"temperature": 0.6}'
    )
    load_format: str = _setting("auto", '"dummy" makes random weights')
    hf_overrides: dict[str, Any] | None = _setting(None, "values that replace those of config.json")
    dtype: str = _setting(
        "auto",
        "auto rounds as the publisher does; float32 rounds nothing",
        choices=("auto", "float32"),
    )
    quantization: str | None = _setting(
        None, "as in vLLM, but only that of the checkpoint: nothing is quantised as it loads"
    )
    kv_cache_dtype: str = _setting(
        "auto",
        "as in vLLM, but only the model's own: FP8 for sparse attention, and else bfloat16",
        choices=("auto", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla"),
    )
    kernels: str = _setting("auto", "xla uses the reference ops", choices=("auto", "xla"))
    seed: int = _setting(0, "seeds dummy weights, and requests that bring no seed", least=0)

    max_model_len: int | None = _setting(None, "the most tokens in a prompt plus its output")
    max_num_seqs: int | None = _setting(None, "the most sequences that run at once")
    max_num_batched_tokens: int | None = _setting(None, "the most tokens in one step")
    gpu_memory_utilization: float = _setting(0.9, "the share of the device's memory to use")
    cpu_offload_gb: float | None = _setting(
        None,
        "GiB of routed experts that each device keeps in host memory; by default as much as the "
        "model needs to fit, and 0 forbids it",
    )
    kv_cache_memory_bytes: int | None = _setting(None, "the size of all the pools together")
    num_gpu_blocks_override: int | None = _setting(None, "the number of 128-token pages of entries")

    enable_prefix_caching: bool | None = _setting(True, "resume prompts from cached pages")
    kv_tiers: list[str] | None = _setting(
        None,
        "where else pages are kept: host:8GiB, dir:PATH or valkey://HOST:PORT; may be repeated",
    )
    kv_transfer_config: dict[str, Any] | None = _setting(
        None, 'with {"kv_role": "kv_producer"}, an answer waits until the tiers have its prompt'
    )

    data_parallel_size: int = _setting(1, "replicas, each with its own requests and pools")
    tensor_parallel_size: int = _setting(1, "devices that share out a replica's heads and experts")
    decode_context_parallel_size: int = _setting(
        1, "devices that share out each request's context; it multiplies the devices"
    )
    enable_expert_parallel: bool = _setting(False, "deal the experts out to all the devices")
    ffn_parallel_size: int = _setting(0, "further devices, which hold only the FFNs", least=0)
    nnodes: int = _setting(1, "hosts that share the mesh; the others run `dsv4 follow`")
    master_addr: str = _setting("127.0.0.1", "where the first host listens for the others")
    master_port: int = _setting(29501, "its port")
    distributed_timeout_seconds: int = _setting(
        60, "how long a host may be silent, or a step may take, before callers get errors"
    )

    speculative_config: dict[str, Any] | None = _setting(
        None, 'a draft head to use, as in {"method": "mtp", "num_speculative_tokens": 3}'
    )

    enable_lora: bool = _setting(False, "let each request name a LoRA adapter")
    max_loras: int = _setting(1, "the most adapters in one step")
    max_lora_rank: int = _setting(16, "the largest rank that an adapter may have")

    precompile: bool = _setting(
        True, "on an accelerator, compile every step at the start and not at its first use"
    )
    enable_traces: bool = _setting(False, "let scoring return and replay each layer's choices")
    enable_return_routed_experts: bool = _setting(False, "give each output its tokens' experts")
    enable_return_picks: bool = _setting(False, "give each output its tokens' picks")

    def __post_init__(self) -> None:
        read_speculation(self.speculative_config)
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if isinstance(value, os.PathLike):
                object.__setattr__(self, name, value := os.fspath(value))
            choices = setting.metadata["choices"]
            if choices and value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
            least = setting.metadata["least"] if setting.type in (int, int | None) else None
            check(name, value, setting.type, ge=least)
        if self.quantization not in (None, *_QUANTIZATIONS):
            raise ValueError(
                f"quantization={self.quantization!r} is not supported. Leave it out: FP8, FP4 and "
                "NVFP4 are read from the checkpoint."
            )
        if self.tokenizer == self.model:  # fetched separately, it might come from another commit
            object.__setattr__(self, "tokenizer", None)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, "(]")
        if self.cpu_offload_gb is not None:
            check_number("cpu_offload_gb", self.cpu_offload_gb, 0, math.inf, "[)")
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise ValueError("Give kv_cache_memory_bytes or num_gpu_blocks_override, not both.")
        if self.kv_tiers and not self.caches_prefixes:
            raise ValueError("kv_tiers hold cached prefixes, so they need enable_prefix_caching.")
        if self.kv_role and all(tier.startswith("host:") for tier in self.kv_tiers or ()):
            raise ValueError(f"kv_transfer_config needs kv_tiers to have {NEEDS_A_TIER}.")
        check_address(self.master_addr, self.master_port)
        self._check_mesh()

    @property
    def speculation(self) -> Speculation | None:
        return read_speculation(self.speculative_config)

    @property
    def adapter_room(self) -> AdapterRoom | None:
        return (
            AdapterRoom(int(self.max_loras), int(self.max_lora_rank)) if self.enable_lora else None
        )

    @property
    def kv_role(self) -> str | None:
        return read_role(self.kv_transfer_config)

    @property
    def caches_prefixes(self) -> bool:
        return self.enable_prefix_caching is not False  # None, as in vLLM, is the default

    def read_chat_template(self) -> str | None:
        """Returns the text of `chat_template`. As in vLLM, it is a file's name or else the text."""
        if (source := self.chat_template) is None:
            return None
        try:
            return decode_text(Path(os.path.expanduser(source)).read_bytes(), source)
        except OSError as error:
            if any(mark in source for mark in "{}\n"):
                return source
            cause = error.strerror
            raise ValueError(f"chat_template {source!r} cannot be read: {cause}.") from None

    def _check_mesh(self) -> None:
        axes = "data_parallel_size", "tensor_parallel_size", "decode_context_parallel_size"
        ffn = self.ffn_parallel_size
        devices, product = math.prod(getattr(self, name) for name in axes), " x ".join(axes)
        if ffn and devices % ffn:
            raise ValueError(
                f"ffn_parallel_size={ffn} does not divide the attention devices, whose number is "
                f"{devices}: {product}."
            )
        if (devices + ffn) % self.nnodes:
            raise ValueError(
                f"nnodes={self.nnodes} does not divide the mesh, whose size is {devices + ffn}: "
                f"{product}{' + ffn_parallel_size' if ffn else ''}."
            )
        if self.nnodes > 1 and ffn % (per_host := (devices + ffn) // self.nnodes):
            raise ValueError(
                f"nnodes={self.nnodes} gives a host {per_host} devices, which does not divide "
                f"ffn_parallel_size={ffn}. Each host must serve only attention or only FFNs."
            )
