"""Wraps the CUDA kernels that ours are measured against: PyTorch's, Humming's and vLLM 0.26's.

Each function makes its own random operands and returns the call to time. They raise ImportError
where PyTorch or the kernel is not installed.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from absl import logging

from pallas_kernels.dense_attention.reference import Heads

Call = Callable[[], Any]
HEADS, WIDTH, INDEX_WIDTH, PAGE_ROWS = 64, 512, 128, 64


def _normal(*shape: int, dtype: str = "bfloat16") -> Any:
    import torch

    return torch.randn(shape, device="cuda").to(getattr(torch, dtype))


def _tensor(values: Any, dtype: str = "int32") -> Any:
    import torch

    return torch.tensor(np.array(values), dtype=getattr(torch, dtype), device="cuda")


def _bytes(*parts: Any) -> Any:
    """Joins the bytes of [pages, ...] tensors end to end within each page."""
    import torch

    return torch.cat([part.flatten(1).view(torch.uint8) for part in parts], dim=1)


def waiting(call: Call) -> Call:
    """Wraps `call` so that it waits for the GPU to finish."""
    import torch

    return lambda: (call(), torch.cuda.synchronize())


def attention_prefill(picks: np.ndarray, rows: int) -> Call:
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

    queries, table = _normal(len(picks), HEADS, WIDTH), _normal(rows, 1, WIDTH)
    indices, sinks = _tensor(picks[:, None]), _normal(HEADS, dtype="float32")
    return lambda: flash_mla_sparse_fwd(queries, table, indices, WIDTH**-0.5, attn_sink=sinks)


def attention_decode(picks: np.ndarray, rows: int) -> Call:
    from vllm.third_party.flashmla import flash_mla_interface as flash_mla

    # A page is rows of 448 FP8 and 64 bfloat16 values, then 8 scale bytes for each, then padding.
    pages = rows // PAGE_ROWS
    values = _bytes(_normal(rows, 448, dtype="float8_e4m3fn"), _normal(rows, 64)).view(pages, -1)
    padded = _bytes(values, _tensor(np.full((pages, 576), 127), "uint8"))
    cache = padded[:, : PAGE_ROWS * 584].view(pages, PAGE_ROWS, 1, 584)
    queries, (plan, _) = _normal(len(picks), 1, HEADS, WIDTH), flash_mla.get_mla_metadata()
    options = {"indices": _tensor(picks[:, None]), "attn_sink": _normal(HEADS, dtype="float32")}
    return lambda: flash_mla.flash_mla_with_kvcache(
        queries, cache, None, None, WIDTH, plan, is_fp8_kvcache=True, **options
    )


def grouped_attention(batch: int, tokens: int, context: int, heads: Heads) -> list[Call]:
    """Prepares each of PyTorch's fused kernels that takes these sizes, on contiguous keys.

    `tokens` is 1 or the whole `context`. One token's heads are also offered as the queries of their
    KV head, which reads each key once.
    """
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    keys, values = (_normal(batch, heads.kv, context, heads.size) for _ in range(2))
    forms = [_normal(batch, heads.count, tokens, heads.size)]
    forms += [_normal(batch, heads.kv, heads.group, heads.size)] * (tokens == 1)

    def attend(backend: Any, queries: Any) -> Any:
        with sdpa_kernel(backend):
            options = {"is_causal": tokens > 1, "enable_gqa": True}
            return scaled_dot_product_attention(queries, keys, values, **options)

    calls: list[Call] = []
    for backend, queries in product(
        (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION), forms
    ):
        try:
            attend(backend, queries)
            calls.append(partial(attend, backend, queries))
        except RuntimeError as error:
            logging.warning("%s does not take queries %s: %s", backend, queries.shape, error)
    return calls


def latent_attention(batch: int, tokens: int, context: int, heads: Heads) -> Call:
    """Prepares FlashMLA's dense kernel, for the last `tokens` of each of `batch` contexts."""
    from vllm.third_party.flashmla import flash_mla_interface as flash_mla

    pages, (plan, _) = batch * context // PAGE_ROWS, flash_mla.get_mla_metadata()
    operands = (
        _normal(batch, tokens, heads.count, heads.size),
        _normal(pages, PAGE_ROWS, 1, heads.size),
        _tensor(np.random.default_rng(0).permutation(pages).reshape(batch, -1)),
        _tensor(np.full(batch, context)),
    )
    return lambda: flash_mla.flash_mla_with_kvcache(*operands, heads.rank, plan, causal=True)


def index_prefill(queries: int, keys: int) -> Call:
    from vllm.third_party import deep_gemm

    operands = (
        _normal(queries, HEADS, INDEX_WIDTH, dtype="float8_e4m3fn"),
        (_normal(keys, INDEX_WIDTH, dtype="float8_e4m3fn"), _tensor(np.ones(keys), "float32")),
        _normal(queries, HEADS, dtype="float32"),
        _tensor(np.zeros(queries)),
        _tensor(np.full(queries, keys)),
    )
    return lambda: deep_gemm.fp8_mqa_logits(*operands, False)


def index_paged(queries: int, keys: int) -> Call:
    from vllm.third_party import deep_gemm

    pages, lengths = queries * keys // PAGE_ROWS, _tensor(np.full((queries, 1), keys))
    codes = _normal(pages, PAGE_ROWS * INDEX_WIDTH, dtype="float8_e4m3fn")
    cache = _bytes(codes, _tensor(np.ones((pages, PAGE_ROWS)), "float32"))
    operands = (
        _normal(queries, 1, HEADS, INDEX_WIDTH, dtype="float8_e4m3fn"),
        cache.view(pages, PAGE_ROWS, 1, INDEX_WIDTH + 4),
        _normal(queries, HEADS, dtype="float32"),
        lengths,
        _tensor(np.random.default_rng(0).permutation(pages).reshape(queries, -1)),
        deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_ROWS, deep_gemm.get_num_sms()),
    )
    return lambda: deep_gemm.fp8_paged_mqa_logits(*operands, keys, False)


def top_k(scores: np.ndarray, k: int) -> Call:
    on_device = _tensor(scores, "float32")
    return lambda: on_device.topk(k, sorted=False)


def fp8_linear(tokens: int, rows: int, columns: int) -> Call:
    from vllm.third_party import deep_gemm

    def operand(length: int, scales: int) -> tuple[Any, Any]:
        ones = _tensor(np.ones((scales, columns // 128)), "float32")
        return _normal(length, columns, dtype="float8_e4m3fn"), ones

    x, weight, out = operand(tokens, tokens), operand(rows, rows // 128), _normal(tokens, rows)
    return lambda: deep_gemm.fp8_gemm_nt(x, weight, out)


def fp4_experts(affinity: np.ndarray, chosen: int, rows: int, columns: int) -> Call:
    """Prepares each token's product with its `chosen` experts of highest `affinity` [T, E]."""
    import torch
    from triton_kernels import matmul_ogs, routing, tensor
    from triton_kernels.tensor_details import layout

    def stack(low: int, high: int, width: int) -> Any:
        shape = affinity.shape[1], rows, width
        return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda").mT

    def arranged(values: Any, how: tuple[Any, dict[str, Any]]) -> Any:
        return tensor.convert_layout(values, how[0], **how[1])

    codes = arranged(
        tensor.wrap_torch_tensor(stack(0, 256, columns // 2), dtype=tensor.FP4),
        layout.make_default_matmul_mxfp4_w_layout(mx_axis=1),
    )
    scales = arranged(
        tensor.wrap_torch_tensor(stack(118, 122, columns // 32)),
        layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8),
    )
    plan, gather, _ = routing.routing(_tensor(affinity, "float32"), chosen)
    x, precision = _normal(len(affinity), columns), matmul_ogs.PrecisionConfig(weight_scale=scales)
    return lambda: matmul_ogs.matmul_ogs(
        x, codes, None, plan, gather_indx=gather, precision_config=precision
    )


def w4a8_experts(affinity: np.ndarray, chosen: int, rows: int, columns: int) -> Call:
    """Prepares the products of `fp4_experts` in Humming, on rows that are grouped by expert.

    Like ours, it quantises its inputs to FP8 in groups of 128, in a kernel before the product.
    """
    import torch
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    experts, choices = affinity.shape[1], np.argsort(affinity)[:, -chosen:].ravel()
    weights = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
    inputs = {"dtype": "float8e4m3", "group_size": 128}
    layer = HummingLayer(rows, columns, weights, inputs, num_experts=experts).cuda()
    layer.weight.view(torch.uint8).random_()
    layer.weight_scale.view(torch.uint8).random_(118, 122)
    layer.transform()
    first_rows = _tensor(np.r_[0, np.bincount(choices, minlength=experts).cumsum()])
    kind = {"gemm_type": "grouped_contiguous"}
    # These are the tiles that it would choose itself, after compiling those of every other size.
    tiles = get_heuristics_config(layer.humming_config, len(choices), **kind)
    x = _normal(len(choices), columns)
    return partial(layer, x, expert_layout=first_rows, compute_config=kind, tuning_config=tiles)
