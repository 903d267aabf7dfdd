"""Clients that others wrote, unchanged, against one server."""

import json
import os
import subprocess
import sys
from typing import Literal

import pydantic
import pytest

from dsv4_jax.client import Client
from dsv4_jax.research import tasks
from scripts.soak.process import ROOT, ServerProcess
from tests.serving.callers import ANSWER, ONE_BUCKET, SUM, WEATHER, WORKING
from tests.serving.two_servers import SAID

pytestmark = pytest.mark.slow
KEY, REPLY, ARGUMENTS = "secret", f"{WORKING}\n{ANSWER}", {"city": "Vilgun"}
FUNCTION = tasks.WEATHER_TOOL["function"]
GREEDY = {"model": "nano", "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def server():
    with ServerProcess("nano", "--api-key", KEY, *ONE_BUCKET) as server:
        yield server
        assert server.metric("dsv4:compilations_total") == 0


def sdk(name, kind, url):
    """It validates each answer against its own model of the protocol."""
    module = pytest.importorskip(name, reason=f"needs {name}, from the dev extra")
    return getattr(module, kind)(base_url=url, api_key=KEY, _strict_response_validation=True)


@pytest.fixture(scope="module")
def openai(server):
    return sdk("openai", "OpenAI", f"{server.url}/v1")


def program(name):
    if not (path := ROOT / ".venv-clients" / "bin" / name).exists():
        pytest.skip(f"needs {name}, which scripts/setup_clients installs")
    return str(path)


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **keywords)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


@pytest.mark.filterwarnings("ignore:deprecated")
def test_openai_completions(openai):
    assert [model.id for model in openai.models.list()] == [openai.models.retrieve("nano").id]
    asked = GREEDY | {"prompt": "Question: What is 47 + 38?\nAnswer:", "max_tokens": 8}
    (choice,) = openai.completions.create(logprobs=1, **asked).choices
    assert choice.text == "".join(choice.logprobs.tokens)
    assert f" {WORKING}".startswith(choice.text)
    lenient = type(openai)(base_url=openai.base_url, api_key=KEY)  # its model wants a finish_reason
    chunks = lenient.completions.create(stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_openai_chat_completions(openai):
    chat = openai.chat.completions
    whole = chat.create(messages=SUM, logprobs=True, **GREEDY)
    assert whole.choices[0].message.content == REPLY
    chunks = list(
        chat.create(messages=SUM, stream=True, stream_options={"include_usage": True}, **GREEDY)
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == REPLY
    assert chunks[-1].usage == whole.usage

    with_tool = GREEDY | {"tools": [tasks.WEATHER_TOOL]}
    (choice,) = chat.create(messages=WEATHER, **with_tool).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", ARGUMENTS)
    result = {"role": "tool", "tool_call_id": call.id, "content": "rainy"}
    answer = chat.create(messages=[*WEATHER, choice.message, result], **with_tool)
    assert answer.choices[0].message.content == "It is rainy in Vilgun."
    deltas = [
        chunk.choices[0].delta for chunk in chat.create(messages=WEATHER, stream=True, **with_tool)
    ]
    pieces = [call.function.arguments for delta in deltas for call in delta.tool_calls or ()]
    assert json.loads("".join(pieces)) == ARGUMENTS


def test_openai_parses_structured_output_and_strict_tools(openai):
    class Verdict(pydantic.BaseModel):
        city: Literal["Oslo", "Tromsø"]
        rainy: bool

    chat = openai.chat.completions
    assert isinstance(
        chat.parse(messages=WEATHER, response_format=Verdict, **GREEDY).choices[0].message.parsed,
        Verdict,
    )
    function = {"name": "judge", "strict": True, "parameters": Verdict.model_json_schema()}
    forced = {"tool_choice": "required", "parallel_tool_calls": False, **GREEDY}
    answer = chat.parse(
        messages=WEATHER, tools=[{"type": "function", "function": function}], **forced
    )
    (call,) = answer.choices[0].message.tool_calls
    assert Verdict(**call.function.parsed_arguments).city in ("Oslo", "Tromsø")


def test_openai_responses(openai):
    assert openai.responses.create(input=SUM, **GREEDY).output_text == REPLY
    with openai.responses.stream(input=SUM, reasoning={"effort": "low"}, **GREEDY) as stream:
        assert stream.get_final_response().output_text == ANSWER

    with_tool = GREEDY | {"tools": [{"type": "function", **FUNCTION}]}
    (call,) = openai.responses.create(input=WEATHER, **with_tool).output
    assert json.loads(call.arguments) == ARGUMENTS
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rainy"}
    answer = openai.responses.create(input=[*WEATHER, call, result], **with_tool)
    assert answer.output_text == "It is rainy in Vilgun."


def test_anthropic_messages(server):
    messages, asked = (
        sdk("anthropic", "Anthropic", server.url).messages,
        GREEDY | {"max_tokens": 2000},
    )
    assert messages.create(messages=SUM, **asked).content[0].text == REPLY
    thinking = {
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "low"},
    }
    with messages.stream(messages=SUM, **thinking, **asked) as stream:
        thought, answer = stream.get_final_message().content
    assert (thought.thinking, answer.text) == (WORKING, ANSWER)

    tool = {"name": FUNCTION["name"], "description": FUNCTION["description"]}
    asked["tools"] = [tool | {"input_schema": FUNCTION["parameters"]}]
    with messages.stream(messages=WEATHER, **asked) as stream:
        called = stream.get_final_message()
    (call,) = called.content
    assert (called.stop_reason, call.input) == ("tool_use", ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rainy"}
    turns = [
        {"role": "assistant", "content": called.content},
        {"role": "user", "content": [result]},
    ]
    answered = messages.create(messages=WEATHER + turns, **asked)
    assert answered.content[0].text == "It is rainy in Vilgun."
    assert answered.usage.cache_read_input_tokens >= 256


STUB_USER = """
import json, sys, grpc, dsv4_pb2 as pb, dsv4_pb2_grpc
target, key, plain, asking, tool = json.loads(sys.argv[1])
stub = dsv4_pb2_grpc.InferenceStub(grpc.insecure_channel(target))
def chat(**fields):
    request = pb.ChatRequest(sampling_params={"temperature": 0}, **fields)
    return [it.choices[0].message for it in stub.Chat(request, metadata=[("x-api-key", key)])]
(call,) = chat(messages=asking, tools=[tool])[0].tool_calls
said = [[it.content for it in chat(messages=plain, stream=stream)] for stream in (False, True)]
print(json.dumps([*said, json.loads(call.arguments)]))
"""


def test_a_stub_generated_from_the_shipped_proto(server, tmp_path):
    outputs = "--python_out=.", "--grpc_python_out=."
    protoc = sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'dsv4_jax' / 'client'}"
    run(*protoc, *outputs, "dsv4.proto", cwd=tmp_path)
    tool = FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"])}
    given = json.dumps([server.target, KEY, SUM, WEATHER, tool])
    whole, pieces, arguments = json.loads(run(sys.executable, "-c", STUB_USER, given, cwd=tmp_path))
    assert whole == ["".join(pieces)] == [REPLY]
    assert len(pieces) > 1
    assert arguments == ARGUMENTS


def test_lm_eval_scores_and_generates(server, tmp_path):
    lm_eval, sums = program("lm_eval"), tasks.held_out_sums()[:4]
    rows = [
        {
            "asked": f"Question: {each.question}\nAnswer:",
            "worked": f"Question: {each.question}\nAnswer: {each.reply.rpartition(' ')[0]}",
            "reply": f" {each.reply}",
            "choices": [each.answer, str(int(each.answer) + 1)],
        }
        for each in sums
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "sums.jsonl"}}}
    kinds = {
        "pick": {
            "output_type": "multiple_choice",
            "doc_to_text": "worked",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_text": "asked",
            "doc_to_target": "reply",
            "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 48},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, kind in kinds.items():
        task = {"task": name, "test_split": "test", **source, **kind}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    model = f"model=nano,base_url={server.url}/v1/completions,auth_token={KEY}"
    flags = "--model local-completions --tasks pick,write --include_path . --log_samples -o out"
    flags += " --batch_size 4"
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    environment = os.environ | offline | {"OPENAI_API_KEY": KEY}
    run(lm_eval, *flags.split(), "--model_args", model, cwd=tmp_path, env=environment)

    (report,) = tmp_path.glob("out/**/results_*.json")
    results = json.loads(report.read_text())["results"]
    assert (results["pick"]["acc,none"], results["write"]["exact_match,none"]) == (1, 1)
    (samples,) = tmp_path.glob("out/**/samples_pick_*.jsonl")
    first = json.loads(samples.read_text().splitlines()[0])
    with Client(server.target, api_key=KEY) as client:
        scores = client.score(rows[0]["worked"], [f" {each}" for each in rows[0]["choices"]])
    reported = [float(logprob) for logprob, _ in first["filtered_resps"]]
    assert reported == [sum(score.logprobs.tolist()) for score in scores]


def behind_smg(module, *arguments):
    router, offline = program("smg"), ROOT / "scripts" / "offline"
    if subprocess.run([offline, "true"]).returncode:
        pytest.skip("needs unshare, and the right to make a network namespace")
    return json.loads(run(offline, sys.executable, "-m", module, router, *arguments, cwd=ROOT))


REAL = pytest.mark.exhaustive(reason="CI hands off between real meshes in one process")


@pytest.mark.parametrize("kind", ["scripted", pytest.param("real", marks=REAL)])
def test_the_smg_router_drives_a_prefill_and_a_decode_server(kind):
    found = behind_smg("tests.serving.two_servers", kind)
    assert found.pop("handoffs") == [{"stored": 4}, {"received": 4}]
    assert list(found) == ["grpc", "http"]
    replies = [reply for both in found.values() for reply in both]
    assert all(replies) if kind == "real" else replies == [SAID] * 4


def test_the_smg_router():
    assert behind_smg("tests.serving.behind_router") == {
        "reasoned": [WORKING, ANSWER],
        "streamed": REPLY,
        "called": [FUNCTION["name"], ARGUMENTS],
    }
