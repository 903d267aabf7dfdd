"""Lists the ops for a TPU and bfloat16 activations. Import it only for such a device.

The kernels take `Lanewise` weights and `LinedRows`. The ops that are not named here are left to
XLA.
"""

from pallas_kernels.attention.tpu import attention, attention_part
from pallas_kernels.experts.tpu import experts, experts_part
from pallas_kernels.grouped_linear.tpu import grouped_linear
from pallas_kernels.index_scores.tpu import index_scores
from pallas_kernels.linear.tpu import linear
from pallas_kernels.ops import Ops
from pallas_kernels.top_k.tpu import top_k

TPU_OPS = Ops(
    attention=attention,
    attention_part=attention_part,
    experts=experts,
    experts_part=experts_part,
    grouped_linear=grouped_linear,
    index_scores=index_scores,
    linear=linear,
    top_k=top_k,
)
