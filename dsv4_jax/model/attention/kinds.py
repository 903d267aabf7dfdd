"""Lists the kinds of attention, by the type of `ModelConfig.attention`."""

from dsv4_jax.config.layers import Latent, MultiQuery
from dsv4_jax.model.attention import latent, multi_query
from dsv4_jax.model.attention.sublayer import AttentionKind, Sublayer
from dsv4_jax.model.layer import BoundLayer

KINDS: dict[type, AttentionKind] = {MultiQuery: multi_query, Latent: latent}


def attention_of(layer: BoundLayer) -> tuple[AttentionKind, Sublayer]:
    """Returns the module that implements the layer's attention, and its functions' argument."""
    (model, _, params, indices), spec = layer, layer.model.config.attention
    sublayer = Sublayer(model.ops, model.config, spec, params.attention, indices.layer)
    return KINDS[type(spec)], sublayer
