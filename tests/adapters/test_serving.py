"""Adapters over HTTP and gRPC, around a scripted device that notes which adapter it is given."""

import argparse
import json
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from dsv4_jax import SamplingParams
from dsv4_jax.checkpoint.adapters.peft import write_adapter
from dsv4_jax.client import Client
from serving.cli.serve import add_serve, options_from
from tests.adapters.support import random_adapter
from tests.serving.callers import fetch, post
from tests.serving.scripted import scripted_llm, scripted_server
from tests.serving.test_families import CHAT, HI, MESSAGES, RESPONSES
from tests.text.guided import GLM

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    CHAT: {"messages": HI, "max_tokens": 2},
    MESSAGES: {"messages": HI, "max_tokens": 2},
    RESPONSES: {"input": "Hi", "max_output_tokens": 16},
}


@pytest.fixture
def server(tmp_path):
    """`used()` returns the folder whose adapter the last step had, or None."""
    llm, last = scripted_llm("glm", GLM), SimpleNamespace()
    llm.settings = replace(llm.settings, enable_lora=True)
    engine, launch, folders = llm.engine, llm.engine.runner.launch, {None: None}
    engine.capacity = replace(engine.capacity, adapters=1)
    engine.forget()
    for seed, name in enumerate(["first", "second"]):
        write_adapter(random_adapter(engine.config, seed), tmp_path / name)
        folders[llm.adapters.read(name, tmp_path / name).digest] = name

    def noting(batch):
        (last.inputs,) = batch.inputs.values()
        return launch(batch)

    engine.runner.launch, modules = noting, {"sql": str(tmp_path / "first")}
    with (
        scripted_server(llm, enable_admin=True, lora_modules=modules) as server,
        Client(server.target) as server.client,
    ):
        server.used = lambda: folders[last.inputs.adapter and last.inputs.adapter.digest]
        server.say("Hm.</think>So.<|user|>")
        yield server


def test_every_route_takes_an_adapter_s_name_as_its_model(server):
    for path, body in BODIES.items():
        for model, folder in {"sql": "first", "glm": None}.items():
            assert post(server, path, model=model, **body)["model"] == model
            assert server.used() == folder
    cards = json.loads(fetch(server, "/v1/models")[1])["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [("glm", None), ("sql", "glm")]


def test_an_adapter_in_another_field_is_refused_and_not_passed_over(server):
    for path, body in BODIES.items():
        for field in "lora_request", "lora_name", "lora_path":
            status, text = fetch(server, path, body | {field: "sql"})[:2]
            assert status == 400
            assert "name as the model" in json.loads(text)["error"]["message"]


def test_adapters_are_loaded_replaced_and_unloaded_over_http(server, tmp_path):
    def refusal(path, **body):
        status, text = fetch(server, path, body)[:2]
        return status, json.loads(text)["error"]["message"]

    second, hello = str(tmp_path / "second"), BODIES[CHAT] | {"model": "sql"}
    for name, path, cause in [
        ("sql", second, "loaded already"),
        ("glm", second, "as the base model is"),
        ("", second, "lora_name is empty"),
        ("sql", str(tmp_path), "has no adapter_config.json"),
    ]:
        status, message = refusal(LOAD, lora_name=name, lora_path=path)
        assert (status, cause in message) == (400, True)
    post(server, CHAT, **hello)
    assert server.used() == "first"
    post(server, LOAD, lora_name="sql", lora_path=second, load_inplace=True)
    post(server, CHAT, **hello)
    assert server.used() == "second"
    post(server, UNLOAD, lora_name="sql")
    assert refusal(CHAT, **hello)[0] == refusal(UNLOAD, lora_name="sql")[0] == 404


def test_adapters_over_grpc(server, tmp_path):
    client, params = server.client, SamplingParams(max_tokens=2)
    assert client.load_lora_adapter("law", tmp_path / "second") == ["sql", "law"]
    for model, folder in {"law": "second", None: None, "sql": "first"}.items():
        client.generate("Hi", params, model=model)
        assert server.used() == folder
    client.chat(HI, params, model="law")
    assert server.used() == "second"
    assert client.unload_lora_adapter("law") == ["sql"]
    with pytest.raises(grpc.RpcError) as refused:
        client.score("Hi", " there", model="law")
    assert refused.value.code() is grpc.StatusCode.NOT_FOUND


def test_only_an_admin_changes_adapters():
    with scripted_server(scripted_llm("glm", GLM)) as server, Client(server.target) as client:
        for call, *arguments in [
            (client.load_lora_adapter, "a", "b"),
            (client.unload_lora_adapter, "a"),
        ]:
            with pytest.raises(grpc.RpcError) as refused:
                call(*arguments)
            assert refused.value.code() is grpc.StatusCode.PERMISSION_DENIED


def test_the_flag_takes_both_of_vllm_s_forms():
    add_serve(parser := argparse.ArgumentParser())
    words = ["nano", "--lora-modules", "a=x=1", '{"name": "b", "path": "y"}']
    assert options_from(parser.parse_args(words)).lora_modules == {"a": "x=1", "b": "y"}
    with pytest.raises(ValueError, match="one name twice"):
        options_from(parser.parse_args([*words, "a=z"]))
