"""Describes a model as a table of layers. Model code branches on this, never on a model's name.

A query attends to up to two sets of cached rows. The window has one row for each recent token. The
entries cover the whole context, with one row for each group of `ratio` tokens. Where a layer has an
indexer, that scores every entry by its index key, and only the top-k entries (the picks) are
attended to. Dense attention is the plainest case: no window, an entry for each token, and no
indexer. A parameter's stack is its array over all the layers that have it.
"""

import enum
from dataclasses import dataclass, field, replace
from typing import ClassVar

from dsv4_jax.config.rotary import Rotary
from pallas_kernels.formats.rows import RowFormat
from pallas_kernels.router.reference import Scoring


class Keys(enum.Enum):
    """Says what an indexer's keys are made from. There is one key for each entry."""

    POOLED = enum.auto()  # the layer's input, pooled by the indexer's own compressor (V4)
    ENTRIES = enum.auto()  # a projection of the entry, taken before its RoPE (V4.1)
    # A layer-normalised projection of the layer's input, with RoPE on its first channels (V3.2).
    INPUT = enum.auto()


@dataclass(frozen=True)
class Candidates:
    """Describes a coarse first selection, which bounds the cost of the indexers above it (V4.1).

    One layer keeps each query's best blocks of neighbouring entries. `confined` layers then score
    only the entries in those blocks.
    """

    blocks: int  # how many are kept
    size: int  # entries in a block


@dataclass(frozen=True)
class Selection:
    """Describes an indexer, which scores a layer's entries for each query and picks the top-k."""

    heads: int
    head_dim: int
    top_k: int
    keys: Keys = Keys.POOLED
    pairs_halves: bool = False  # RoPE pairs channel i of r with i + r / 2, not with its neighbour
    candidates: Candidates | None = None


@dataclass(frozen=True)
class Compression:
    """Describes how a layer turns each group of `ratio` tokens into one entry.

    A compressor pools the group by learned gates. With a ratio of 1, each token is an entry. Layers
    with equal compressions share their parameter stacks and KV-cache pools.
    """

    ratio: int
    overlap: bool  # an entry also pools the group before its own
    selection: Selection | None  # with None, a query attends to every entry
    biased: bool = True  # the gates get a learned bias for each position in the group

    @property
    def name(self) -> str:
        """Returns the key of these layers' parameters and pools."""
        return f"ratio{self.ratio}"


EVERY_TOKEN = Compression(1, overlap=False, selection=None, biased=False)


class Makes(enum.Flag):
    """Says which inputs of attention a layer computes itself.

    A layer borrows any other that it needs from the nearest layer below that makes it.
    """

    NOTHING = 0
    ENTRIES = enum.auto()  # it writes entries to the KV cache
    KEYS = enum.auto()  # it writes index keys to the KV cache
    PICKS = enum.auto()  # it scores the index keys, and picks the top-k entries
    CANDIDATES = enum.auto()  # it keeps the best blocks for the `confined` layers above
    INDEX = KEYS | PICKS  # it has a whole indexer


@dataclass(frozen=True)
class HyperConnections:
    """Describes hyper-connections, which replace the residual stream with several streams.

    Each sublayer (attention or FFN) reads a weighted sum of the streams. It then mixes them by a
    doubly stochastic matrix, and adds its output to each. All the weights depend on the token.
    """

    streams: int
    sinkhorn_rounds: int  # iterations that make the mixing matrix doubly stochastic
    eps: float  # keeps the weights and Sinkhorn's divisors above zero
    shifted: bool = False  # a sublayer reads with the weights that the previous one computed


@dataclass(frozen=True)
class Mixture:
    """Describes a mixture-of-experts FFN: each token uses its top-k experts and the shared ones."""

    experts: int  # routed experts
    experts_per_token: int
    width: int  # the intermediate size of one routed expert
    shared_width: int  # the intermediate size of all the shared experts together, or 0 for none
    scale: float  # multiplies the routing weights
    swiglu_limit: float  # where SwiGLU's inputs are clamped; infinite for no clamp
    hashed: bool = False  # a table by token id chooses the experts; scores only weight them
    scoring: Scoring = "sqrtsoftplus"  # how the router's logits become scores
    normalize: bool = True  # the chosen experts' scores are divided by their sum
    groups: tuple[int, int] = (1, 1)  # the number of expert groups, and how many a token may use


@dataclass(frozen=True)
class Mlp:
    """Describes a dense SwiGLU FFN."""

    width: int  # the intermediate size


@dataclass(frozen=True)
class Layer:
    """Describes one transformer layer: its attention, its residual scheme and its FFN."""

    window: int  # the tokens in its sliding window, or 0 for none
    rotary: Rotary
    compression: Compression | None  # with None, it attends only to the window
    residual: HyperConnections | None  # with None, sublayers add to a single stream as usual
    ffn: Mixture | Mlp
    makes: Makes = Makes.NOTHING
    confined: bool = False  # its indexer scores only the `Candidates` kept by a layer below
    engram: bool = False  # an Engram lookup updates its input

    @property
    def attends_densely(self) -> bool:
        """Says whether a query attends to a row of every token so far, and to nothing else."""
        return not self.window and self.compression == EVERY_TOKEN


@dataclass(frozen=True)
class MultiQuery:
    """Describes the attention of V4 and V4.1: one cached row is every head's key and value."""

    heads: int
    head_dim: int  # the channels of a cached row, and of a query
    query_rank: int  # the width between the query's down and up projections
    output_groups: int  # the output projection first reduces each of these groups of heads apart
    output_rank: int  # the channels to which it reduces a group
    normalizes_queries: bool = False  # each head's query is RMS-normalised
    quantizes_heads: bool = False  # the heads' outputs are quantised for the output projection

    @property
    def query_dim(self) -> int:
        """Returns the channels of one head's query, as the up projection makes it."""
        return self.head_dim


@dataclass(frozen=True)
class Latent:
    """Describes multi-head latent attention (MLA).

    A cached row is a latent followed by rotary channels. Each head has its own matrices that turn
    the latent into its key and its value.
    """

    heads: int
    head_dim: int  # the channels of a cached row, and of a query that has absorbed the key matrix
    query_rank: int  # the width between the query's down and up projections, or 0 if it has one
    rank: int  # the channels of the latent
    key_dim: int  # the channels of a head's key, apart from the rotary ones
    value_dim: int
    scale: float  # multiplies the attention scores before the softmax
    norm_eps: float | None = None  # of the latents' norms, if it is not the model's

    @property
    def query_dim(self) -> int:
        """Returns the channels of one head's query, as the up projection makes it."""
        return self.key_dim + self.head_dim - self.rank

    @property
    def output_groups(self) -> int:
        """Returns the groups of heads that tensor parallelism may deal out: each head is one."""
        return self.heads


@dataclass(frozen=True)
class GroupedQuery:
    """Describes grouped-query attention (GQA): each group of heads shares a key and a value.

    A cached row holds the first group's key and value, then the second's, and so on.
    """

    heads: int
    kv_heads: int  # the number of groups
    head_dim: int
    normalizes_heads: bool = False  # each query and key is RMS-normalised, with learned gains
    query_rank: ClassVar[int] = 0  # queries are projected straight from the input

    @property
    def query_dim(self) -> int:
        """Returns the channels of one head's query."""
        return self.head_dim

    @property
    def output_groups(self) -> int:
        """Returns the groups of heads that tensor parallelism may deal out, with their rows."""
        return self.kv_heads

    @property
    def row_width(self) -> int:
        """Returns the channels of a cached row."""
        return self.kv_heads * 2 * self.head_dim


@dataclass(frozen=True)
class Engram:
    """Describes Engram: embedding tables in host memory that are indexed by hashes of n-grams.

    Each Engram layer has a table. In it, each n-gram that ends at a token finds a row for each
    head.
    """

    table_rows: tuple[int, ...]  # the rows of each Engram layer's table
    longest: int  # the n-grams have from 2 to this many tokens
    heads: int  # hash heads for each n-gram length
    head_dim: int  # the channels of a table's row
    least_prime: int  # each column owns a different prime number of rows, at least this many
    compressed_vocab_size: int  # the ids left when tokens that normalise alike are merged
    pad_token: int  # stands for the positions before the start of the text
    group: ClassVar[int] = 32  # how many of a row's FP8 codes share a scale

    @property
    def columns(self) -> int:
        """Returns how many rows a token looks up in a table: one for each length and head."""
        return (self.longest - 1) * self.heads

    @property
    def row_bytes(self) -> int:
        """Returns the size of a row, which is its e4m3 codes and then their E8M0 scales."""
        return self.head_dim + -(-self.head_dim // self.group)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Returns the shape of one token's lookup: [Engram layers, columns, uint32 words]."""
        return len(self.table_rows), self.columns, -(-self.row_bytes // 4)


@dataclass(frozen=True)
class RowFormats:
    """Says how each kind of KV-cache row is quantised. With float32 activations, none is."""

    window: RowFormat
    entries: RowFormat
    keys: RowFormat  # index keys


@dataclass(frozen=True)
class Release:
    """Says how the publisher stores matrices. Dummy weights follow it; real ones need not."""

    dense: str = "fp8"  # or "bf16"
    experts: str = "fp4"  # or "nvfp4", "fp8", "bf16"
    block: tuple[int, int] = (128, 128)  # rows and columns that share an FP8 scale
    # Converted folders hold the queries' scales in whole blocks, so no block may be cut by heads.
    whole_query_blocks: bool = False


@dataclass(frozen=True)
class Run:
    """Describes consecutive layers that compile as one loop: `repeats` copies of `pattern`."""

    first: int  # the index of its first layer
    pattern: tuple[Layer, ...]
    repeats: int


@dataclass(frozen=True)
class Mtp:
    """Describes a multi-token prediction (MTP) draft head, which drafts one token at a time."""

    blocks: tuple[Layer, ...]  # the head's own layers
    tokens: int  # the drafts for a sequence in one step
    # The head's layer index, if the checkpoint stores it as a further layer (V3.2, GLM). Such a
    # head joins the normalised hidden state to the token's embedding before one projection.
    layer: int | None = None
    keeps_picks: bool = False  # a step's later drafts reuse the indexer's picks of its first

    @property
    def lookahead(self) -> int:
        """Returns how many positions past a sequence's end drafting writes to the KV cache."""
        return self.tokens


@dataclass(frozen=True)
class DSpark:
    """Describes a DSpark draft head, which drafts a block of tokens in one pass.

    Its layers attend to rows made from the backbone's streams. A low-rank Markov head then adjusts
    each draft's logits for the token before it.
    """

    blocks: tuple[Layer, ...]  # the head's own layers
    tokens: int  # how many of a pass's first positions become drafts, and are verified
    block_size: int  # the positions in one pass
    noise_token: int  # the input at every position of a pass but the first
    # It reads the streams that enter these backbone layers. The number of layers, as an index,
    # stands for the streams that leave the last.
    tapped: tuple[int, ...]
    markov_rank: int  # the width of the Markov head's embedding

    @property
    def lookahead(self) -> int:
        """Returns how many positions past a sequence's end drafting writes to the KV cache."""
        return self.block_size


@dataclass(frozen=True)
class ModelConfig:
    """Describes a model of any family. It is hashable, so it can be a static argument of `jit`."""

    family: str  # the `model_type`, which chooses tensor names and chat formats
    vocab_size: int
    hidden_size: int
    attention: MultiQuery | Latent | GroupedQuery  # one for all layers, whose weights share stacks
    norm_eps: float
    max_positions: int
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    layers: tuple[Layer, ...]
    formats: RowFormats
    engram: Engram | None = None
    release: Release = Release()
    tied_embeddings: bool = False  # the output head is the embedding matrix
    draft: Mtp | DSpark | None = None  # the draft head, only if speculative decoding uses it
    # Ids that stand for an image or the like, and mean nothing without it.
    placeholder_ids: tuple[int, ...] = field(default=(), compare=False, repr=False)
    # The checkpoint's tokenizer at start-up, to check weight updates. No program depends on it.
    tokenizer_digest: str | None = field(default=None, compare=False, repr=False)

    @property
    def drafts(self) -> int:
        """Returns the drafts for a sequence in one step, or 0 without a draft head."""
        return self.draft.tokens if self.draft else 0

    @property
    def backbone(self) -> "ModelConfig":
        """Returns this config without its draft head."""
        return replace(self, draft=None)

    @property
    def draft_blocks(self) -> "ModelConfig":
        """Returns the config of a model whose layers are the draft head's blocks."""
        assert self.draft
        return replace(self, layers=self.draft.blocks, engram=None, draft=None)

    @property
    def tapped(self) -> tuple[int, ...]:
        """Returns the layers whose input streams a DSpark head reads, if there is one."""
        return self.draft.tapped if isinstance(self.draft, DSpark) else ()

    @property
    def window(self) -> int:
        """Returns the longest sliding window of any layer, or 0 if none has one."""
        return max(layer.window for layer in self.layers)

    @property
    def streams(self) -> int:
        residual = self.layers[0].residual
        return residual.streams if residual else 1

    @property
    def mixtures(self) -> dict[int, Mixture]:
        """Returns the MoE FFNs by layer index, in stack order. They differ only in `hashed`."""
        ffns = enumerate(layer.ffn for layer in self.layers)
        return {index: ffn for index, ffn in ffns if isinstance(ffn, Mixture)}

    @property
    def mlps(self) -> dict[int, Mlp]:
        """Returns the dense FFNs by layer index, in stack order."""
        ffns = enumerate(layer.ffn for layer in self.layers)
        return {index: ffn for index, ffn in ffns if isinstance(ffn, Mlp)}

    @property
    def engram_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.engram]

    @property
    def compressions(self) -> dict[Compression, list[int]]:
        """Returns the indices of the layers that use each compression."""
        users: dict[Compression, list[int]] = {}
        for index, layer in enumerate(self.layers):
            if layer.compression:
                users.setdefault(layer.compression, []).append(index)
        return users

    def makers(self, compression: Compression, made: Makes) -> list[int]:
        """Returns the layers with this compression that compute `made`, rather than borrow it."""
        return [i for i in self.compressions[compression] if made in self.layers[i].makes]

    @property
    def first_upper_layer(self) -> int | None:
        """Returns the last layer that makes entries, or None if no layer above borrows them.

        It and the layers above it are V4.1's upper layers. Once it has written its entries, a token
        affects later ones only through sliding windows, so most of a long prompt can skip the rest.
        """
        users = [index for index, layer in enumerate(self.layers) if layer.compression]
        makers = [index for index in users if Makes.ENTRIES in self.layers[index].makes]
        return makers[-1] if makers[-1:] != users[-1:] else None

    @property
    def upper_reach(self) -> int:
        """Returns how many tokens back the last layer's window rows reach via the upper layers."""
        upper = () if self.first_upper_layer is None else self.layers[self.first_upper_layer : -1]
        return sum(layer.window - 1 for layer in upper)


def cut_into_runs(layers: tuple[Layer, ...], start: int = 0) -> list[Run]:
    """Cuts `layers` into the runs whose patterns have the fewest layers in total.

    Each pattern is compiled once, so this keeps programs small. `start` is the first layer's index.
    """
    layers = tuple(map(_unhashed, layers))  # the kind of routing is data, so it ends no run
    best: dict[int, list[Run]] = {len(layers): []}
    for first in reversed(range(len(layers))):
        rest = layers[first:]
        options = [
            [Run(start + first, rest[:period], repeats), *best[first + period * repeats]]
            for period in range(1, len(rest) + 1)
            for repeats in range(len(rest) // period, 0, -1)
            if rest[:period] * repeats == rest[: period * repeats]
        ]
        best[first] = min(options, key=lambda runs: sum(len(run.pattern) for run in runs))
    return best[0]


def _unhashed(layer: Layer) -> Layer:
    ffn = layer.ffn
    return replace(layer, ffn=replace(ffn, hashed=False)) if isinstance(ffn, Mixture) else layer
