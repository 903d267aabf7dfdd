"""Lists the ops for a Hopper GPU and bfloat16 activations. Import it only for such a device."""

from pallas_kernels.attention.gpu import attention, attention_part
from pallas_kernels.block_scores.gpu import block_scores
from pallas_kernels.compress.gpu import compress
from pallas_kernels.cutoff.gpu import cutoff
from pallas_kernels.engram.gpu import add_engram
from pallas_kernels.experts.gpu import experts, experts_part
from pallas_kernels.grouped_linear.gpu import grouped_linear
from pallas_kernels.hyper_connection.gpu import (
    pass_streams,
    read_streams,
    sum_streams,
    weigh_streams,
    write_streams,
)
from pallas_kernels.index_scores.gpu import index_scores
from pallas_kernels.linear.gpu import linear
from pallas_kernels.merge_attention.gpu import merge_attention
from pallas_kernels.norm.gpu import layer_norm, norm_for_linears, rms_norm
from pallas_kernels.ops import Ops
from pallas_kernels.rotary.gpu import rotate_heads
from pallas_kernels.router.gpu import route
from pallas_kernels.store.gpu import pack_queries, store_rows
from pallas_kernels.swiglu.gpu import swiglu
from pallas_kernels.top_k.gpu import top_k

HOPPER_OPS = Ops(
    attention=attention,
    attention_part=attention_part,
    block_scores=block_scores,
    compress=compress,
    cutoff=cutoff,
    experts=experts,
    experts_part=experts_part,
    grouped_linear=grouped_linear,
    index_scores=index_scores,
    layer_norm=layer_norm,
    linear=linear,
    merge_attention=merge_attention,
    norm_for_linears=norm_for_linears,
    pack_queries=pack_queries,
    pass_streams=pass_streams,
    read_streams=read_streams,
    add_engram=add_engram,
    rms_norm=rms_norm,
    rotate_heads=rotate_heads,
    route=route,
    store_rows=store_rows,
    sum_streams=sum_streams,
    swiglu=swiglu,
    top_k=top_k,
    weigh_streams=weigh_streams,
    write_streams=write_streams,
)
