"""Checks that a request's bits depend on its own LoRA adapter, and on no other."""

from collections.abc import Iterator

from dsv4_jax.checkpoint.adapters.adapter import new_adapter, with_random_effect
from dsv4_jax.research.probe.rig import Finding, Rig, reusable_tokens
from dsv4_jax.runtime.adapters import PackedAdapter

MOST_ADAPTERS = 4


def with_adapters(rig: Rig) -> Iterator[Finding]:
    """Runs a short and a long prompt with several random adapters, and with none.

    Unless the engine has very many slots, there is one adapter too many, so one is replaced.
    """
    count = min(rig.capacity.adapters + 1, MOST_ADAPTERS)
    adapters = [None, *(_random_adapter(rig, seed) for seed in range(count))]
    long = next((tokens for tokens in rig.prompts if reusable_tokens(len(tokens))), rig.prompts[-1])
    pairs = [(tokens, adapter) for tokens in (long, rig.prompts[0]) for adapter in adapters]
    alone = [rig.read(rig.engine(), [tokens], adapters=[x])[0] for tokens, x in pairs]
    all_differ = len({reading.rows.tobytes() for reading in alone}) == len(alone)

    engine, prompts, mixtures = rig.engine(), [tokens for tokens, _ in pairs], list[int]()

    def watch() -> None:
        mixtures.append(len({sequence.adapter for sequence in engine.scheduler.running}))

    mixed = rig.read(engine, prompts, adapters=adapters, after_step=watch)
    reached = all_differ and max(mixtures) > 1
    yield Finding.of("with mixed adapters", zip(mixed, alone, strict=True), reached=reached)

    # A page that one adapter found under another's key would change its bits.
    engine, twice = rig.engine(caching=True), [x for x in adapters for _ in range(2)]
    readings = [rig.read(engine, [long], adapters=[x], allow_hits=True)[0] for x in twice]
    expected = [alone[adapters.index(adapter)] for adapter in twice]
    reached = all_differ and all(reading.cached_tokens for reading in readings[1::2])
    compared = zip(readings, expected, strict=True)
    yield Finding.of("a miss and a hit with each adapter", compared, reached=reached)

    if rig.capacity.drafts:
        engine = rig.engine(drafts=rig.capacity.drafts)
        compared = zip(rig.read(engine, prompts, adapters=adapters), alone, strict=True)
        _, verified, _ = engine.metrics.drafting
        yield Finding.of("with adapters and drafts", compared, reached=verified.value > 0)


def _random_adapter(rig: Rig, seed: int) -> PackedAdapter:
    most = rig.settings.max_lora_rank
    rank = max(1, most >> seed)
    adapter = with_random_effect(new_adapter(rig.config, rank, rank, None, False, seed), seed)
    return PackedAdapter.of(rig.config, adapter, most)
