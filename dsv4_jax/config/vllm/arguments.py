"""Says what becomes of each argument of vLLM 0.36 that is not a setting here.

An argument that asks for what is done anyway, or that cannot change a result, is taken (accepted)
and has no effect. Any other is refused, with advice on what to use instead.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """Decides which values of an argument are taken."""

    takes: Callable[[Any], bool]  # says whether a value is taken
    advice: str = ""  # for the error that any other value raises


class Argument(NamedTuple):
    values: str  # how many values follow its flag: "0", "1" or "+"
    rule: Rule


TAKEN = Rule(lambda _: True)


def refused(advice: str) -> Rule:
    """Returns a rule that takes only a value that turns the feature off: false, zero or empty."""
    return Rule(lambda value: not value, advice)


def only(advice: str, words: str) -> Rule:
    """Returns a rule that takes only the values in the space-separated `words`."""
    values = words.split()
    return Rule(lambda value: str(value) in values, f"{advice} What is taken: {', '.join(values)}.")


def with_keys(advice: str, words: str) -> Rule:
    """Returns a rule that takes a dict in which only the keys in `words` are turned on."""
    keys = words.split()

    def takes(value: Any) -> bool:
        return isinstance(value, Mapping) and all(key in keys or not value[key] for key in value)

    return Rule(takes, f"{advice} The keys that are taken: {', '.join(keys)}.")


# `name` is a switch, `name=` has one value, and `name=...` has several.
_TABLE = {
    # What is always done here. Turning it off would only cost speed or a feature.
    """
    enable_auto_tool_choice enable_reasoning enable_chunked_prefill async_scheduling
    enable_prompt_tokens_details enable_tokenizer_info_endpoint language_model_only
    """: TAKEN,
    "tokenizer_mode=": only(
        "The model's family chooses the chat format. Leave it out.",
        "auto hf slow deepseek_v32 deepseek_v4 deepseek_v41",
    ),
    "tool_call_parser=": only(
        "The model's family chooses the parser. Leave it out.",
        "deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41 glm45 glm47 hermes",
    ),
    "reasoning_parser=": only(
        "The model's family chooses the parser. Leave it out.",
        "deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 glm45 glm47 qwen3",
    ),
    "chat_template_content_format=": only(
        "A message's parts are joined into one string.", "auto string"
    ),
    "response_role=": only("Replies have the assistant's role.", "assistant"),
    "runner= task= convert=": only("Models only generate and score text.", "auto generate none"),
    "model_impl= config_format=": only(
        "Models have one implementation, and are described by config.json.", "auto vllm hf"
    ),
    "logprobs_mode=": only("Give logprobs_mode with each request.", "raw_logprobs"),
    "scheduling_policy=": only(
        "Requests run in order of priority, and then of arrival.", "fcfs priority"
    ),
    "pipeline_parallel_size= prefill_context_parallel_size=": only(
        "Use tensor_parallel_size or decode_context_parallel_size, with nnodes for several hosts.",
        "1",
    ),
    "structured_outputs_config=": with_keys(
        "Each request gives its own structured_outputs.",
        "backend reasoning_parser disable_fallback",
    ),
    # What would change a result, or what callers can reach.
    "lora_dtype=": only("Adapters are float32.", "auto"),
    """
    lora_split_k_reduction= lora_target_modules=... enable_lora_embedding_modules
    max_lora_cls_labels= default_mm_loras= enable_mixed_moe_lora_format enable_moe_shared_loras
    enable_tower_connector_lora fully_sharded_loras max_expert_lora_rank=
    """: refused("Adapters are float32, on dense projections, and whole on every device."),
    "node_rank= headless headless_client_handshake_address=": refused(
        "Run `dsv4 follow --nnodes N --node-rank R` on each further host."
    ),
    """
    data_parallel_size_local= data_parallel_rank= data_parallel_start_rank=
    data_parallel_address= data_parallel_rpc_port= data_parallel_external_lb
    data_parallel_hybrid_lb data_parallel_multi_port_external_lb
    data_parallel_supervisor_port= dp_supervisor_probe_failure_threshold=
    dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s= elastic_ep_max_dp_size=
    enable_elastic_ep enable_fault_tolerance fault_tolerance_config=
    """: refused(
        "One server leads all replicas. For several hosts, use nnodes, master_addr and `dsv4 "
        "follow`."
    ),
    "device_ids=...": refused("Set CUDA_VISIBLE_DEVICES."),
    "kv_offloading_backend= kv_offloading_size= kv_events_config=": refused(
        "Use kv_tiers, such as host:8GiB or valkey://HOST:PORT, to keep and share cached pages."
    ),
    """
    offload_backend= offload_group_size= offload_num_in_group= offload_params=...
    offload_prefetch_step= cpu_offload_params=...
    """: refused("Use cpu_offload_gb, which offloads routed experts."),
    "download_dir= hf_token=": refused(
        "Set HF_HOME for the hub's cache, and HF_TOKEN for its token."
    ),
    """
    hf_config_path= rope_scaling= rope_theta= model_class_overrides= disable_sliding_window
    """: refused("Change the config with hf_overrides."),
    "quantization_config= kv_cache_dtype_skip_layers=...": refused(
        "Weights are held as they are stored, and caches as the publisher holds them."
    ),
    "kv_sharing_fast_prefill swa_bounded_replay": refused(
        "Leave it out: prefill skips work only where that changes no bit."
    ),
    "spec_model=": refused(
        "Only the checkpoint's own draft head is used. Name it in speculative_config."
    ),
    "enable_trace_replay aux_output_config=": refused(
        "Use enable_traces, and score with trace or replay."
    ),
    """
    logits_processors=... masked_token_ids=... return_sampling_mask watermark_config=
    """: refused("Give logit_bias, allowed_token_ids or structured_outputs with each request."),
    """
    skip_tokenizer_init tokens_only enable_prompt_token_ids enable_prompt_embeds
    """: refused("Send token ids as the prompt, and ask for return_token_ids or detokenize=False."),
    """
    return_tokens_as_token_ids enable_force_include_usage exclude_tools_when_tool_choice_none
    tool_strict_level= max_tokenize_tokens=
    """: refused(
        "Say so in each request: return_tokens_as_token_ids, stream_options, tools and a tool's "
        "strict."
    ),
    """
    trust_request_chat_template chat_template_config= reasoning_effort_map=
    anthropic_disabled_thinking_effort= cohere_format= cohere_is_reasoning_model
    """: refused("Use chat_template and --default-chat-template-kwargs."),
    "max_num_queued_tokens=": refused("Use --max-num-queued-reqs."),
    "grpc": refused("gRPC is always served, on --grpc-port."),
    """
    uds= root_path= middleware=... ssl_ca_certs= ssl_cert_reqs= ssl_ciphers=
    enable_ssl_refresh h11_max_header_count= h11_max_incomplete_event_size=
    """: refused(
        "Use --host, --port, --ssl-certfile and --ssl-keyfile, or a reverse proxy for more."
    ),
    """
    otlp_traces_endpoint= collect_detailed_traces=... profiler_config=
    enable_per_request_metrics per_request_spec_decode_metrics= enable_server_load_tracking
    """: refused("Read /metrics or get_metrics(), or profile with jax.profiler."),
    "weight_transfer_config= worker_extension_cls=": refused("Use update_weights."),
    """
    endpoint_plugin_stop_timeout= io_processor_plugin= reasoning_parser_plugin=
    tool_parser_plugin= tool_server= worker_cls= scheduler_cls= additional_config=
    model_share_config= enable_scale_out pooler_config= diffusion_config= ec_events_config=
    ec_manager_config= ec_transfer_config= enable_mm_embeds mm_encoder_only
    mm_tensor_refs_config=
    """: refused("There are no plug-ins, and only text is generated. Leave it out."),
    # How weights are fetched and read. A checkpoint's code is never run.
    """
    trust_remote_code code_revision= allow_deprecated_quantization safetensors_load_strategy=
    safetensors_prefetch_block_size= safetensors_prefetch_num_threads=
    shuffle_safetensors_files model_loader_extra_config= ignore_patterns=... use_tqdm_on_load
    release_weight_page_cache pt_load_map_location= max_parallel_loading_workers=
    enable_ep_weight_filter checkpoint_prepare_on_startup fail_on_environ_validation
    """: TAKEN,
    # vLLM's kernels and compiler.
    """
    enforce_eager compilation_config= optimization_level= performance_mode=
    cudagraph_capture_sizes=... max_cudagraph_capture_size= max_seq_len_to_capture=
    attention_backend= attention_config= kernel_config= ir_op_priority=
    enable_flash_late_interaction enable_flashinfer_autotune monokernel moe_backend=
    linear_backend= sparse_indexer_topk_backend= guided_decoding_backend= reasoning_config=
    engram_config= use_fp64_gumbel specialize_active_lora
    """: TAKEN,
    # vLLM's memory and scheduler.
    """
    block_size= swap_space= enable_extensible_kv_cache prefix_cache_retention_interval=
    prefix_caching_hash_algo= prefix_match_unit= disable_hybrid_kv_cache_manager
    enable_sleep_mode sleep_mode_backend= sleep_mode_offload_cudagraph
    sleep_preserve_parameter_names=... enable_cumem_allocator enable_nccl_comm_suspend
    max_num_scheduled_tokens= max_num_active_seqs= max_async_kv_loads_per_step=
    max_num_inflight_kv_loads= long_prefill_token_threshold=
    long_prefill_token_threshold_adaptive pp_microbatch_min_tokens= scheduler_reserve_full_isl
    watermark= prefill_hold_max_wait= prefill_hold_ttft_weight= prefill_schedule_interval=
    enable_prefill_hold cache_aware_admission_threshold= cache_aware_admission_window=
    async_scheduling_depth= stream_interval= max_cpu_loras=
    """: TAKEN,
    # vLLM's processes, and how they communicate.
    """
    distributed_executor_backend= data_parallel_backend=
    data_parallel_coordinator_startup_timeout_seconds= cpu_distributed_timeout_seconds=
    numa_bind numa_bind_cpus=... numa_bind_nodes=... dcp_comm_backend=
    dcp_kv_cache_interleave_size= dcp_q_replicate cp_kv_cache_interleave_size= enable_hc_sp
    enable_batch_sharded_sampling all2all_backend= all2all_timeout_seconds=
    dbo_decode_token_threshold= dbo_prefill_token_threshold= dbo_schedule= enable_dbo
    ubatch_size= enable_shm_tensor_arena dp_sync_interval= disable_nccl_for_dp_synchronization
    enable_eplb eplb_config= expert_placement_strategy= ray_workers_use_nsight
    disable_custom_all_reduce api_server_count= renderer_num_workers= watchdog_config=
    """: TAKEN,
    # Images, which are refused, and layers that these models do not have.
    """
    disable_chunked_mm_input interleave_mm_strings limit_mm_per_prompt= mm_device_do_normalize
    mm_encoder_attn_backend= mm_encoder_attn_dtype= mm_encoder_fp8_scale_path=
    mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin=
    mm_encoder_fp8_scale_save_path= mm_encoder_tp_mode= mm_hasher_algorithm=
    mm_ipc_gpu_memory_gb= mm_processor_cache_gb= mm_processor_cache_type= mm_processor_device=
    mm_processor_kwargs= mm_shm_cache_buffer_name= mm_shm_cache_max_object_size_mb=
    mm_tensor_ipc= skip_mm_profiling trust_request_mm_kwargs allowed_local_media_path=
    allowed_media_domains=... media_io_kwargs= video_pruning_method= video_pruning_rate=
    encoder_cache_size= enable_mamba_cache_stochastic_rounding
    enable_mamba_shared_prefix_checkpoint mamba_backend= mamba_block_size= mamba_cache_dtype=
    mamba_cache_philox_rounds= mamba_prefill_backend= mamba_ssm_cache_dtype=
    mamba_ssu_algorithm= replayssm_buffer_len= use_replayssm gdn_prefill_backend=
    kda_decode_backend= kda_prefill_backend=
    """: TAKEN,
    # vLLM's logs, metrics and labels.
    """
    disable_log_requests disable_log_stats enable_log_deltas enable_log_outputs
    enable_log_requests log_error_stack log_level= max_log_len= uvicorn_log_level=
    logging_config= aggregate_engine_logging enable_logging_iteration_details
    show_hidden_metrics_for_version= kv_cache_metrics kv_cache_metrics_sample=
    custom_histogram_buckets=... cudagraph_metrics enable_layerwise_nvtx_tracing
    enable_mfu_metrics jit_monitor_mode= jit_monitor_verbose disable_fastapi_docs
    enable_offline_docs enable_request_id_headers fingerprint_mode= fingerprint_value=
    sse_keep_alive_interval=
    """: TAKEN,
    # vLLM's engine has these. Here they are flags of `dsv4 serve`, and mean nothing elsewhere.
    "served_model_name=... max_logprobs= max_num_queued_reqs= shutdown_timeout=": TAKEN,
}
_VALUES = {"": "0", "=": "1", "=...": "+"}

ARGUMENTS = {
    (name := entry.partition("=")[0]): Argument(_VALUES[entry.removeprefix(name)], rule)
    for entries, rule in _TABLE.items()
    for entry in entries.split()
}

# Other names for settings. A dot leads to a key of a dict.
ALIASES = {
    "device_memory_utilization": "gpu_memory_utilization",
    "spec_method": "speculative_config.method",
    "spec_tokens": "speculative_config.num_speculative_tokens",
}

SHORT_FLAGS = {
    "-asc": "api_server_count",
    "-ac": "attention_config",
    "-cc": "compilation_config",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dpr": "data_parallel_start_rank",
    "-dcp": "decode_context_parallel_size",
    "-dc": "diffusion_config",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-r": "node_rank",
    "-pp": "pipeline_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}
