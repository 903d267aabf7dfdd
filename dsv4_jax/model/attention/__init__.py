"""Defines the attention sublayer, over paged pools and over one whole sequence."""

from dsv4_jax.config.layers import GroupedQuery, Latent, MultiQuery
from dsv4_jax.model.attention.dense_latent import DenseLatentKind
from dsv4_jax.model.attention.grouped_query import GroupedQueryKind
from dsv4_jax.model.attention.kind import DenseKind, SparseKind
from dsv4_jax.model.attention.latent import LatentKind
from dsv4_jax.model.attention.multi_query import MultiQueryKind
from dsv4_jax.model.layer import BoundLayer

SPARSE_KINDS: dict[type, type[SparseKind]] = {MultiQuery: MultiQueryKind, Latent: LatentKind}
DENSE_KINDS: dict[type, type[DenseKind]] = {GroupedQuery: GroupedQueryKind, Latent: DenseLatentKind}


def attention_of(layer: BoundLayer) -> SparseKind:
    """Returns the attention of a layer that has a window or an indexer."""
    return SPARSE_KINDS[type(layer.model.config.attention)](layer)


def dense_attention_of(layer: BoundLayer) -> DenseKind:
    """Returns the attention of a layer that `attends_densely`."""
    return DENSE_KINDS[type(layer.model.config.attention)](layer)
