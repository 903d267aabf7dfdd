"""Which rows skip the decoder, and which snapshots they leave, on the simulated device."""

import random
from collections import defaultdict

import pytest

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.runtime.device import Batch
from dsv4_jax.runtime.fit.capacity import choose_upper_buckets
from dsv4_jax.runtime.packing import HostOutput, pack_known_ngrams, pack_late_ngrams
from dsv4_jax.sampling.sampler import FAILED
from dsv4_jax.scheduler.sequence import LAST_SAMPLED, NO_TOKEN, Chunk, Sequence
from dsv4_jax.text.prompts import Prompt
from tests.engine.simulated import cached, simulated

REACH = 200
TAIL = REACH + PAGE_TOKENS
X = list(range(10, 910)) * 2


def skipping(**sizes):
    """An engine whose device fails if a wanted row, or a hit, rests on a row that was skipped."""
    engine = simulated(**{"pages": 48, "snapshots": 48, "snapshot_tokens": TAIL} | sizes)
    launch, sound = engine.runner.launch, {}

    def checked(batch):
        for chunk in batch.chunks[0]:
            exact_from = chunk.floor and chunk.floor + REACH
            if chunk.admitted:
                assert all(sound[page] for page in chunk.admitted.window_pages.values())
            sound.update({page.window: True for page in chunk.new_pages})
            for position in range(chunk.start, min(chunk.end, exact_from)):
                sound[chunk.sequence.window_pages[position // PAGE_TOKENS]] = False
            wanted = [*chunk.scored[:1], *[chunk.end - 1] * chunk.samples]
            assert all(position - 127 >= exact_from for position in wanted if exact_from)
        return launch(batch)

    engine.runner.launch = checked
    return engine


def test_a_long_prompt_skips_up_to_the_tail_of_its_last_page():
    engine = skipping()
    assert cached(engine, X[:1300]) + cached(engine, X[:1300]) == [0, 1280]
    assert engine.metrics.skipped.value == 1280 - TAIL


@pytest.mark.parametrize(
    ("length", "options"),
    [(1300, {"prompt_logprobs": 0}), (TAIL + 64, {})],
    ids=["scored", "short"],
)
def test_other_prompts_skip_nothing(length, options):
    engine = skipping()
    cached(engine, X[:length], **options)
    assert engine.metrics.skipped.value == 0


def test_scoring_skips_the_start_of_its_context():
    engine = skipping(caches_prefixes=False)
    list(engine.run([engine.prepare_scoring(Prompt(X[:1300], None, None, 900))]))
    assert engine.metrics.skipped.value == 896 - TAIL


def test_a_shared_prefix_hits_from_the_third_request_on():
    engine, hits = skipping(), []
    for question in range(3):
        hits += cached(engine, X[:640] + [question] * 700)
    assert hits == [0, 0, 640]


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine = skipping()
    assert cached(engine, *(X[:640] + [question] * 700 for question in range(3))) == [0, 640, 640]
    assert engine.metrics.skipped.value > 3 * (640 - TAIL)


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_never_rests_on_a_skipped_row(seed):
    rng, engine = random.Random(seed), skipping(pages=30, step_tokens=150, snapshots=6)
    hits = []
    for _ in range(8):
        cuts = [rng.choice([130, 512, 700, 1200]) for _ in range(3)]
        prompts = [X[:cut] + [rng.randrange(3)] * rng.choice([0, 5, 600]) for cut in cuts]
        hits += cached(engine, *prompts, outputs=rng.choice([1, 140]))
    assert any(hits)
    assert engine.metrics.skipped.value > 0


def test_the_decoder_gets_a_bucket_for_decodes_and_one_for_a_tail():
    buckets = 8, 32, 128, 256, 1024, 2048, 4096, 8192
    assert choose_upper_buckets(buckets, 256, 2541) == (256, 4096)
    assert choose_upper_buckets(buckets[:5], 512, 2541) == (256,)
    assert choose_upper_buckets(buckets[:1], 1, 2541) == ()


def test_ngrams_take_in_tokens_and_drafts_that_only_the_device_knew():
    def chunk(known, slot, start, tokens, drafts=0, replica=0):
        sequence = Sequence(known, [], len(known), 9, range(0), replica=replica)
        return Chunk(sequence, slot, start, tokens, [], None, True, (), drafts)

    def drafts_of(chunk):
        return [11] * chunk.drafts

    prefill, draft = chunk([5, 6, 7, 8], 0, 1, [6, 7]), LAST_SAMPLED - 1
    first = [prefill, chunk([1, 2], 1, 2, [LAST_SAMPLED, draft], 1)]
    second = [chunk([9], 0, 1, [LAST_SAMPLED], replica=1), chunk([3, 4], 1, 1, [4, draft], 1, 1)]
    batch, padding = Batch([first, second], 4, defaultdict(list)), [-1] * 3
    assert pack_known_ngrams(batch, 3).tolist() == [[6, 5, -1], [7, 6, 5], *[padding] * 6]
    in_flight = HostOutput([[[], [3, 4, NO_TOKEN]], [[FAILED, NO_TOKEN, NO_TOKEN]]], [0, 0])
    rows, ngrams = pack_late_ngrams(batch, 3, lambda: in_flight, drafts_of)
    assert rows.tolist() == [2, 3, 4, 5, 6]
    assert ngrams.tolist() == [[4, 3, 2], [11, 4, 3], [0, 9, -1], [4, 3, -1], [11, 4, 3]]
    _, none = pack_late_ngrams(batch._replace(chunks=[[prefill]]), 3, pytest.fail, pytest.fail)
    assert none.shape == (0, 3)
