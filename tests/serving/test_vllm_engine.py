"""The limits on lists, and what `VllmEngine` and `/metrics` say of a scripted model."""

import grpc
import pytest
from prometheus_client import values
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc

from dsv4_jax import SamplingParams
from dsv4_jax.client import dsv4_pb2
from serving import limits
from tests.serving.scripted import scripted_llm, scripted_server
from tests.text.guided import GLM

# All that examples/observability/prometheus_grafana/grafana.json reads, in vLLM's repository.
DASHBOARD = """
    e2e_request_latency_seconds_bucket prompt_tokens_total generation_tokens_total
    inter_token_latency_seconds_bucket request_time_per_output_token_seconds_bucket
    num_requests_running num_requests_waiting time_to_first_token_seconds_bucket
    kv_cache_usage_perc request_prompt_tokens_bucket request_generation_tokens_bucket
    request_success_total request_queue_time_seconds_sum request_prefill_time_seconds_sum
    request_decode_time_seconds_sum request_max_num_generation_tokens_sum
"""


@pytest.fixture(scope="module")
def server():
    with scripted_server(scripted_llm("glm", GLM)) as server:
        server.say("Hello")
        yield server


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.target, [("grpc.enable_http_proxy", 0)]) as channel:
        yield vllm_engine_pb2_grpc.VllmEngineStub(channel)


def generate(stub, ids, **options):
    params = pb.SamplingParams(max_tokens=1, **options)
    request = pb.GenerateRequest(tokenized={"input_ids": ids}, sampling_params=params)
    return [response.complete for response in stub.Generate(request)]


def test_model_info_names_the_family(stub):
    info = stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.model_type, *info.architectures) == ("glm_moe_dsa", "GlmMoeDsaForCausalLM")


def test_a_prompt_that_is_too_long_can_be_truncated(server, stub):
    (ending,) = generate(stub, [5] * 9000 + GLM.encode("Hi"), truncate_prompt_tokens=2)
    assert ending.prompt_tokens == 2
    assert server.prompt().endswith("Hi")


def test_a_list_over_its_limit_is_refused(stub):
    generate(stub, [5], stop_token_ids=[7] * limits.STOP_TOKENS)
    with pytest.raises(grpc.RpcError, match="stop_token_ids is 1025, but the limit is 1024"):
        generate(stub, [5], stop_token_ids=[7] * (limits.STOP_TOKENS + 1))


MANY = ["a"] * (limits.GRAMMAR_CHOICES + 1)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"stop": MANY}, "stop strings"),
        ({"bad_words": MANY}, "bad_words"),
        ({"allowed_token_ids": range(limits.LISTED_TOKENS + 1)}, "allowed_token_ids"),
        ({"logit_bias": range(limits.LISTED_TOKENS + 1)}, "logit_bias"),
        ({"structured_outputs": {"choice": MANY}}, "choice"),
        (dsv4_pb2.SamplingParams(structured_outputs={"choice": {"values": MANY}}), "choice"),
        (pb.SamplingParams(choice={"choices": MANY}), "choice"),
    ],
)
def test_every_list_has_a_limit_in_every_form(options, named):
    with pytest.raises(ValueError, match=f"{named} is .* the limit"):
        limits.check_lists(options)


def test_a_bad_word_has_a_longest_length():
    params = SamplingParams(bad_words=["a" * (limits.BAD_WORD_CHARACTERS + 1)])
    with pytest.raises(ValueError, match="a word in bad_words"):
        limits.check_params(params, 20)


def test_every_series_of_the_dashboard_is_exported(server):
    text = server.opener.open(f"{server.url}/metrics").read().decode()
    exported = {line.partition("{")[0] for line in text.splitlines()}
    assert {f"vllm:{name}" for name in DASHBOARD.split()} <= exported


@pytest.mark.parametrize("multiprocess", [False, True])
def test_a_histogram_counts_only_its_own_engine(multiprocess, monkeypatch, tmp_path):
    if multiprocess:
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
        monkeypatch.setattr(values, "ValueClass", values.get_value_class())  # as at its import
    other = scripted_llm("glm", GLM)
    for length in 2, 3, 7:
        other.engine.metrics.prompt_length.observe(length)
    name = "vllm:request_prompt_tokens"
    (lengths,) = [each for each in other.get_metrics() if each.name == name]
    assert (lengths.count, lengths.sum) == (3, 12)
    assert [lengths.buckets[it] for it in ("1", "2", "5", "1000000", "+Inf")] == [0, 1, 2, 3, 3]
    (fresh,) = [each for each in scripted_llm("glm", GLM).get_metrics() if each.name == name]
    assert fresh.count == 0
    assert not any(tmp_path.iterdir())


def test_a_call_that_is_not_served_says_so(stub):
    with pytest.raises(grpc.RpcError, match="does not have this call") as refusal:
        stub.Embed(pb.EmbedRequest())
    assert refusal.value.code() is grpc.StatusCode.UNIMPLEMENTED
