"""A model as a typed table of layers. Model code branches on this, never on a model's name."""

import enum
from dataclasses import dataclass, field, replace
from typing import ClassVar

from pallas_kernels.formats.rows import RowFormat


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    magnitude: float = 1.0  # of the rotated channels


@dataclass(frozen=True)
class Rotary:
    channels: int  # the last channels of a head, turned in neighbouring pairs
    theta: float
    yarn: Yarn | None = None


class Keys(enum.Enum):
    """What index keys are made from."""

    POOLED = enum.auto()  # the layer's input, by a compressor of their own
    ENTRIES = enum.auto()  # the entries, before their rotation
    INPUT = enum.auto()  # the layer's input, layer-normalised; their first channels are rotated


@dataclass(frozen=True)
class Candidates:
    """The best blocks of neighbouring entries, to which later selections are confined."""

    blocks: int
    size: int


@dataclass(frozen=True)
class Selection:
    """An indexer that scores a layer's entries and keeps the best."""

    heads: int
    head_dim: int
    top_k: int
    keys: Keys = Keys.POOLED
    pairs_halves: bool = False  # rotation pairs channel i with i + r / 2
    candidates: Candidates | None = None


@dataclass(frozen=True)
class Compression:
    """Each `ratio` tokens become one entry. Layers with equal compression share their stacks."""

    ratio: int
    overlap: bool  # an entry also pools the group before its own
    selection: Selection | None  # None attends to every entry
    biased: bool = True  # by a token's place in its group

    @property
    def name(self) -> str:
        """The key of these layers' parameters and pools."""
        return f"ratio{self.ratio}"


class Makes(enum.Flag):
    """What a layer makes itself. The rest it takes from the nearest layer below that does."""

    NOTHING = 0
    ENTRIES = enum.auto()
    KEYS = enum.auto()
    PICKS = enum.auto()
    CANDIDATES = enum.auto()
    INDEX = KEYS | PICKS


@dataclass(frozen=True)
class HyperConnections:
    streams: int
    sinkhorn_rounds: int
    eps: float
    shifted: bool = False  # a sublayer reads by the weights that the one before it made


@dataclass(frozen=True)
class Mixture:
    experts: int
    experts_per_token: int
    width: int
    shared_width: int
    scale: float
    swiglu_limit: float
    hashed: bool = False  # the token id chooses the experts
    sigmoid: bool = False  # scores them, in place of the root of a softplus
    groups: tuple[int, int] = (1, 1)  # of experts, and how many a token may choose from


@dataclass(frozen=True)
class Mlp:
    width: int


@dataclass(frozen=True)
class Layer:
    window: int  # 0 for none
    rotary: Rotary
    compression: Compression | None
    residual: HyperConnections | None  # None adds to a single stream
    ffn: Mixture | Mlp
    makes: Makes = Makes.NOTHING
    confined: bool = False  # it picks among the candidates
    engram: bool = False


@dataclass(frozen=True)
class Latent:
    """Rows are a latent and a rotated tail. Each head has its own keys and values of the latent."""

    rank: int
    key_dim: int  # of a head, without the rotated channels
    scale: float  # of the softmax


@dataclass(frozen=True)
class Engram:
    """Tables on the host, in which the n-grams that end at a token find a row for each head."""

    table_rows: tuple[int, ...]  # for each Engram layer
    longest: int  # n-gram
    heads: int  # for each length from 2 on
    head_dim: int
    least_prime: int
    compressed_vocab_size: int
    pad_token: int
    group: ClassVar[int] = 32  # codes of a row that share a scale

    @property
    def columns(self) -> int:
        return (self.longest - 1) * self.heads

    @property
    def row_bytes(self) -> int:
        """Its e4m3 codes, then their E8M0 scales."""
        return self.head_dim + -(-self.head_dim // self.group)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the uint32 words that a token brings from the tables."""
        return len(self.table_rows), self.columns, -(-self.row_bytes // 4)


@dataclass(frozen=True)
class RowFormats:
    """How cached rows are stored, unless nothing is rounded."""

    window: RowFormat
    entries: RowFormat
    keys: RowFormat


@dataclass(frozen=True)
class Release:
    """How the publisher stores matrices. Dummy weights follow it; real ones need not."""

    dense: str = "fp8"  # or "bf16"
    experts: str = "fp4"  # or "nvfp4", "fp8", "bf16"
    block: tuple[int, int] = (128, 128)  # rows and columns that share an FP8 scale


@dataclass(frozen=True)
class Run:
    """`repeats` copies of `pattern`, from layer `first` on."""

    first: int
    pattern: tuple[Layer, ...]
    repeats: int


@dataclass(frozen=True)
class Mtp:
    blocks: tuple[Layer, ...]
    tokens: int  # drafts in a step
    # Set for a head that is stored as a further layer. It reads the normalised hidden state, which
    # it joins to the token's embedding before one projection.
    layer: int | None = None
    keeps_picks: bool = False  # a step's later drafts attend to what its first one picked

    @property
    def lookahead(self) -> int:
        """The positions past a request's length at which drafting stores rows."""
        return self.tokens


@dataclass(frozen=True)
class DSpark:
    blocks: tuple[Layer, ...]
    tokens: int  # the first of a block's drafts, which are those that are verified
    block_size: int
    noise_token: int
    tapped: tuple[int, ...]  # it reads the streams that enter these layers, or leave the last
    markov_rank: int

    @property
    def lookahead(self) -> int:
        return self.block_size


@dataclass(frozen=True)
class ModelConfig:
    family: str  # for tensor names and chat formats
    vocab_size: int
    hidden_size: int
    heads: int
    head_dim: int  # of a cached row, and so of a query that meets it
    query_rank: int
    output_groups: int
    output_rank: int
    norm_eps: float
    max_positions: int
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    layers: tuple[Layer, ...]
    formats: RowFormats
    latent: Latent | None = None  # each head is then an output group; it has no sink
    normalizes_queries: bool = False  # each head's
    quantizes_heads: bool = False  # as they enter the output projection
    engram: Engram | None = None
    release: Release = Release()
    draft: Mtp | DSpark | None = None  # only if it is used
    # Ids that stand for an image or the like, and mean nothing without it.
    placeholder_ids: tuple[int, ...] = field(default=(), compare=False, repr=False)
    # Of the checkpoint's tokenizer as it was at the start, for updates. No program depends on it.
    tokenizer_digest: str | None = field(default=None, compare=False, repr=False)

    @property
    def drafts(self) -> int:
        return self.draft.tokens if self.draft else 0

    @property
    def backbone(self) -> "ModelConfig":
        return replace(self, draft=None)

    @property
    def draft_blocks(self) -> "ModelConfig":
        assert self.draft
        return replace(self, layers=self.draft.blocks, engram=None, draft=None)

    @property
    def tapped(self) -> tuple[int, ...]:
        return self.draft.tapped if isinstance(self.draft, DSpark) else ()

    @property
    def window(self) -> int:
        return max(layer.window for layer in self.layers)

    @property
    def streams(self) -> int:
        residual = self.layers[0].residual
        return residual.streams if residual else 1

    @property
    def query_dim(self) -> int:
        """Of a head, as it is projected."""
        latent = self.latent
        return latent.key_dim + self.head_dim - latent.rank if latent else self.head_dim

    @property
    def mixtures(self) -> dict[int, Mixture]:
        """By layer, in the order of their stacks. They differ only in being hashed."""
        ffns = enumerate(layer.ffn for layer in self.layers)
        return {index: ffn for index, ffn in ffns if isinstance(ffn, Mixture)}

    @property
    def mlps(self) -> dict[int, Mlp]:
        ffns = enumerate(layer.ffn for layer in self.layers)
        return {index: ffn for index, ffn in ffns if isinstance(ffn, Mlp)}

    @property
    def engram_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.engram]

    @property
    def compressions(self) -> dict[Compression, list[int]]:
        """The layers that use each compression."""
        users: dict[Compression, list[int]] = {}
        for index, layer in enumerate(self.layers):
            if layer.compression:
                users.setdefault(layer.compression, []).append(index)
        return users

    def makers(self, compression: Compression, made: Makes) -> list[int]:
        """The layers of that compression that make `made`, in the order of their stacks."""
        return [i for i in self.compressions[compression] if made in self.layers[i].makes]

    @property
    def first_upper_layer(self) -> int | None:
        """The last layer that makes entries, if others above it borrow them.

        From there up, a token reaches later ones only through windows.
        """
        users = [index for index, layer in enumerate(self.layers) if layer.compression]
        makers = [index for index in users if Makes.ENTRIES in self.layers[index].makes]
        return makers[-1] if makers[-1:] != users[-1:] else None

    @property
    def upper_reach(self) -> int:
        """How many tokens back the window rows of the decoder's last layer depend on."""
        lower = () if self.first_upper_layer is None else self.layers[self.first_upper_layer : -1]
        return sum(layer.window - 1 for layer in lower)


def cut_into_runs(layers: tuple[Layer, ...], start: int = 0) -> list[Run]:
    """The runs whose patterns, which are compiled, are shortest in all. `start` numbers them."""
    layers = tuple(map(_unhashed, layers))  # hashed or scored routing is data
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
