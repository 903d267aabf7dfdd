"""A prefill engine answers only once the tier has its pages, and a decoder is right regardless."""

import pytest

from dsv4_jax import LLM, SamplingParams
from dsv4_jax.config.settings import Settings
from dsv4_jax.engine import handoffs
from dsv4_jax.tiers import tier
from dsv4_jax.tiers.stores import open_store
from tests.engine.simulated import cached, plain_output, simulated, submit
from tests.engine.support import prompt
from tests.engine.test_tier_faults import Store

TOKENS = prompt(3 * 128 + 1)
PREFILL = {"kv_transfer_params": {"do_remote_decode": True}}


def hand_off(engine, tokens=TOKENS, outputs=1, **options):
    """Steps without `Engine.run`, which would also wait for the writes."""
    engine.add(request := submit(engine, tokens, outputs, extra_args=PREFILL, **options))
    while request not in engine.step() or not request.finished:
        pass
    assert engine.idle
    return request.output().kv_transfer_params


def decode(engine, answer, tokens=TOKENS):
    """Checks the output, and returns how much was cached."""
    return cached(engine, tokens, outputs=3, extra_args={"kv_transfer_params": answer})[0]


def outcomes(engine):
    return {name: each.value for name, each in engine.metrics.handoffs.items() if each.value}


@pytest.fixture
def store():
    yield (store := Store())
    store.gate.set()


@pytest.mark.parametrize("window", [128, 200])
@pytest.mark.parametrize("length", [1, 128, 129, 256, 257, 600])
@pytest.mark.parametrize("options", [{}, {"outputs": 150, "n": 2}], ids=["one token", "more"])
def test_the_decoder_computes_only_the_prompt_s_last_page(store, window, length, options):
    tokens = prompt(length)
    first = simulated(store, window=window, pages=14, replicas=2, shards=3)
    second = simulated(store, window=window, shards=2, step_tokens=16)
    answer = hand_off(first, tokens, **options)
    assert (answer["do_remote_prefill"], answer["do_remote_decode"]) == (True, False)
    decode(second, answer, tokens)
    assert second.runner.rows == (length - 1) % 128 + 1 + 2  # and two decodes
    assert (outcomes(first), outcomes(second)) == ({"stored": 1}, {"received": 1})


def held_handoff(store):
    """An engine, and a request whose only choice has ended while the store holds its write."""
    store.held.add("put")
    engine = simulated(store)
    engine.add(request := submit(engine, TOKENS, extra_args=PREFILL))
    while not request.choices[0].finish_reason:
        engine.step()
    assert store.entered.wait(60)
    return engine, request


def test_the_answer_waits_for_the_store_while_other_requests_use_every_page(store):
    engine, request = held_handoff(store)
    engine.add(other := submit(engine, prompt(700, 1), 5))
    while not other.finished:
        engine.step()
    assert other.output().outputs[0].token_ids == plain_output(prompt(700, 1), 5)
    assert (request.finished, request.take_delta(), engine.idle) == (False, None, False)
    store.gate.set()
    while request not in engine.step():
        pass
    last = request.take_delta()
    assert (last.finished, last.outputs[0].finish_reason) == (True, "length")
    assert decode(simulated(store), last.kv_transfer_params) == 384


@pytest.mark.parametrize("limit", [1, handoffs.REWRITE_BYTES], ids=["a page at a time", "at once"])
def test_pages_that_the_device_has_and_the_store_has_lost_are_written_again(
    store, monkeypatch, limit
):
    monkeypatch.setattr(handoffs, "REWRITE_BYTES", limit)
    engine = simulated(store, replicas=2)
    cached(engine, prompt(5, 1), TOKENS)  # on the second replica
    store.values.clear()
    assert decode(simulated(store), hand_off(engine)) == 384


def test_writes_that_a_full_backlog_dropped_are_made_good(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tier, "BACKLOG_BYTES", 2 * 512)
        engine, request = held_handoff(store)
    assert engine.tiers.tiers[0].pages["dropped"] == 2
    store.gate.set()
    while not request.finished:
        engine.step()
    assert decode(simulated(store), request.kv_transfer_params) == 384


def assert_failed(engine, answer, cause, store):
    assert (answer["do_remote_prefill"], outcomes(engine)) == (False, {"failed": 1})
    assert cause in answer["error"]
    assert decode(simulated(store), answer) == 0


@pytest.mark.parametrize("call", ["put", "contains"])
def test_a_store_that_fails_is_reported_although_another_does_not(store, call):
    store.failing.add(call)
    engine = simulated(Store(), store)
    assert_failed(engine, hand_off(engine), "A tier failed", store)


@pytest.mark.parametrize("size", ["100B", "2KB"])
def test_a_store_that_is_too_small_is_reported(tmp_path, size):
    engine = simulated(store := open_store(f"dir:{tmp_path}:{size}", 1))
    assert_failed(engine, hand_off(engine), "too small", store)


def test_a_store_that_hangs_is_reported(store, monkeypatch):
    engine, request = held_handoff(store)
    monkeypatch.setattr(tier, "STALLED_SECONDS", 0)
    assert engine.step() == [request]
    assert_failed(engine, request.kv_transfer_params, "stopped answering", Store())


def test_pages_that_neither_the_store_nor_the_device_has_are_reported(store):
    engine, request = held_handoff(store)
    store.put = lambda values: None  # loses all but the write that it holds
    engine.forget()
    store.gate.set()
    while not request.finished:
        engine.step()
    assert_failed(engine, request.kv_transfer_params, "no longer has", Store())


@pytest.mark.parametrize("end", [lambda e, request: e.abort(request), lambda e, _: e.reset()])
def test_a_request_that_waits_for_the_store_can_be_ended(store, end):
    engine, request = held_handoff(store)
    engine.runner.recover = lambda: None
    end(engine, request)
    assert (request.finished, engine.idle) == (True, True)
    assert "aborted" in request.kv_transfer_params["error"]


def test_this_process_s_own_memory_is_no_way_to_another(store):
    private = open_store("host:1B", 1)
    with pytest.raises(ValueError, match="a tier that the other server reads too"):
        submit(simulated(private), TOKENS, extra_args=PREFILL)
    assert hand_off(simulated(private, store))["do_remote_prefill"]


def test_a_decoder_that_cannot_use_the_pages_says_why(store, caplog):
    answer, upgraded = hand_off(simulated(store)), simulated(store)
    upgraded.tiers.numerics = b"another"
    decoders = {"other weights": upgraded, "no shared tier": simulated()}
    for cause, engine in (decoders | {"did not give": simulated(Store())}).items():
        assert (decode(engine, answer), outcomes(engine)) == (0, {"missed": 1})
        assert "computed 384 tokens" in caplog.messages[-1]
        assert cause in caplog.messages[-1]


def test_a_request_that_scores_its_prompt_is_no_miss(store):
    answer, engine = {"kv_transfer_params": hand_off(simulated(store))}, simulated(store)
    assert cached(engine, TOKENS, prompt_logprobs=0, extra_args=answer) == [0]
    assert outcomes(engine) == {}


def test_a_producer_hands_off_what_nothing_marks(store):
    settings = Settings(kv_tiers=["dir:kv"], kv_transfer_config={"kv_role": "kv_producer"})
    llm = LLM.from_engine(simulated(store), settings, None, {})
    (output,) = llm.generate([TOKENS], SamplingParams(max_tokens=1), use_tqdm=False)
    assert decode(simulated(store), output.kv_transfer_params) == 384


@pytest.mark.parametrize(
    ("extra_args", "message"),
    [
        ({"do_remote_decode": True}, "can hold only kv_transfer_params"),
        ({"kv_transfer_params": "yes"}, "must be an object"),
        ({"kv_transfer_params": {"do_remote_decode": "no"}}, "must be true or false"),
    ],
)
def test_bad_transfer_params_are_refused(extra_args, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(extra_args=extra_args)


@pytest.mark.parametrize(
    ("config", "tiers", "message"),
    [
        ({"kv_role": "prefill"}, ["dir:kv"], "one of kv_producer"),
        ({"kv_role": "kv_both", "kv_connector": "NixlConnector"}, ["dir:kv"], "no connector"),
        ({"kv_role": "kv_consumer"}, ["host:1GiB"], "the other server reads too"),
        ({"kv_role": "kv_producer"}, None, "the other server reads too"),
    ],
)
def test_a_bad_transfer_config_is_refused(config, tiers, message):
    with pytest.raises(ValueError, match=message):
        LLM(kv_transfer_config=config, kv_tiers=tiers)
