"""Defines the attention sublayer, over paged pools and over one whole sequence."""

from dsv4_jax.config.layers import Latent, MultiQuery
from dsv4_jax.model.attention.kind import AttentionKind
from dsv4_jax.model.attention.latent import LatentKind
from dsv4_jax.model.attention.multi_query import MultiQueryKind
from dsv4_jax.model.layer import BoundLayer

KINDS: dict[type, type[AttentionKind]] = {MultiQuery: MultiQueryKind, Latent: LatentKind}


def attention_of(layer: BoundLayer) -> AttentionKind:
    return KINDS[type(layer.model.config.attention)](layer)
