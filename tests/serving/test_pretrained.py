"""SmolLM2 behind the server, against transformers: OpenAI's client, and lm-eval."""

import json

import numpy as np
import pytest

from scripts.soak.process import ServerProcess
from tests.text.pretrained import SMOLLM2, hub_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.notebooks]
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Australia": "Canberra", "Türkiye": "Ankara"}


@pytest.fixture(scope="module")
def theirs():
    transformers = pytest.importorskip("transformers", reason="needs the transformers extra")
    hub_tokenizer(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture(scope="module")
def server(theirs):
    sizes = "--max-num-batched-tokens 16 --max-num-seqs 4 --max-model-len 256"
    sizes += " --num-gpu-blocks-override 8"
    with ServerProcess(SMOLLM2, "--dtype", "float32", *sizes.split()) as server:
        yield server


def test_openai_s_client_gets_the_reply_of_transformers(server, theirs):
    openai, (model, tokenizer) = pytest.importorskip("openai", reason="needs openai"), theirs
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**prompt, do_sample=False, max_new_tokens=24)[
        0, prompt["input_ids"].shape[1] :
    ]
    asked = {"model": SMOLLM2, "messages": messages, "temperature": 0, "max_tokens": 24}

    whole = client.chat.completions.create(logprobs=True, **asked)
    (choice,) = whole.choices
    assert choice.message.content == tokenizer.decode(reply, skip_special_tokens=True)
    assert (choice.finish_reason, "Paris" in choice.message.content) == ("stop", True)
    assert "".join(each.token for each in choice.logprobs.content) == tokenizer.decode(reply)
    assert whole.usage.prompt_tokens == prompt["input_ids"].shape[1]
    chunks = client.chat.completions.create(stream=True, **asked)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content

    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Lyon", "Paris"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    (choice,) = client.chat.completions.create(response_format=form, **asked).choices
    assert json.loads(choice.message.content) == {"city": "Paris"}
    with pytest.raises(openai.BadRequestError, match="shows no tools"):
        client.chat.completions.create(
            tools=[{"type": "function", "function": {"name": "f"}}], **asked
        )


def test_lm_eval_gives_the_same_scores_through_the_server_as_through_transformers(
    server, theirs, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")  # or `datasets` reports each load to a server
    lm_eval = pytest.importorskip("lm_eval", reason="needs lm-eval[api]")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    rows = [
        {"asked": f"The capital of {country} is", "choices": [city, "Sydney"], "city": f" {city}"}
        for country, city in CAPITALS.items()
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(file)}, "cache_dir": str(tmp_path)}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "doc_to_text": "asked",
    }
    pick = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    write = {"output_type": "generate_until", "doc_to_target": "city"}
    write["generation_kwargs"] = {"until": [".", ","], "max_gen_toks": 5, "do_sample": False}
    tasks = [
        common | pick | {"task": "pick", "metric_list": [{"metric": "acc"}]},
        common | write | {"task": "write", "metric_list": [{"metric": "exact_match"}]},
    ]
    manager = TaskManager(include_defaults=False)
    url = f"{server.url}/v1/completions"
    ours, expected = (
        lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)
        for model in (
            LocalCompletionsAPI(base_url=url, model=SMOLLM2, batch_size=4),
            HFLM(theirs[0], tokenizer=theirs[1]),
        )
    )

    def replies(report, task):
        return [sample["filtered_resps"] for sample in report["samples"][task]]

    assert ours["results"] == expected["results"]
    assert ours["results"]["pick"]["acc,none"] >= 0.5
    assert replies(ours, "write") == replies(expected, "write")
    np.testing.assert_allclose(replies(ours, "pick"), replies(expected, "pick"), atol=1e-3)
