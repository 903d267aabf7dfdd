"""Servers that answer as vLLM and SGLang do, and servers that answer wrongly."""

import numpy as np
import pytest

from dsv4_jax import research
from dsv4_jax.research.sources.names import as_source
from serving.cli import main
from tests.research.toys import TOKENIZER, Bigrams, completion, serving

PROMPTS = ["The otter sings. é🦦", {"context": "The heron", "continuation": " waits."}]


def by_id(token):
    return f"token_id:{token}"


def by_text(token):
    spelling = TOKENIZER.token_bytes(token)
    return spelling.decode("latin-1" if "\ufffd" in TOKENIZER.decode([token]) else "utf-8")


def like_vllm(body, headers):
    return completion(body, by_id if body.get("return_tokens_as_token_ids") else by_text)


def like_sglang(body, headers):
    assert (body["model"], body["max_tokens"] > 0, body["logprobs"] > 0) == ("toy", True, True)
    return completion(body, by_text)


def strict(body, headers):
    if "return_tokens_as_token_ids" in body:
        return 400, {"error": "Unrecognized request argument: return_tokens_as_token_ids"}
    return completion(body, by_text)


@pytest.mark.parametrize(
    ("answer", "path"), [(like_vllm, ""), (like_sglang, "/v1/"), (strict, "/v1/completions")]
)
@pytest.mark.parametrize("top", [0, 5])
def test_a_server_s_values_arrive_to_the_bit(answer, path, top):
    with serving(answer) as url:
        found = research.compare(
            Bigrams(), url + path, PROMPTS, top_logprobs=top, tokenizer=TOKENIZER
        )
    assert (found.verdict, found.gap.top1) == ("identical", 1 if top else None)
    for ours, theirs in zip(found.a.scores, found.b.scores, strict=True):
        np.testing.assert_array_equal(ours.top_token_ids, theirs.top_token_ids)


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_server_s_default_penalties_do_not_reach_an_evaluation(is_strict):
    defaults = {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 2}

    def answer(body, headers):
        if is_strict and "repetition_penalty" in body:
            return 400, {"error": "Unrecognized request argument: repetition_penalty"}
        return {"choices": [{"text": str([body.get(*each) for each in defaults.items()])}]}

    with serving(answer) as url:
        (reply,) = research.Endpoint(url).complete([[5]], 8, [])
    assert reply.text == str([0, 0, 2 if is_strict else 1])


def test_without_a_tokenizer_a_token_that_is_named_by_its_text_is_unknown():
    with serving(like_sglang) as url:
        found = research.compare(Bigrams(), url, [[5, 6, 7]])
        with pytest.raises(ValueError, match=r"Name a tokenizer.*404"):
            research.score(url, ["some text"])
    assert (found.verdict, found.gap.top1) == ("identical", None)


def echoed(reply):
    return reply["choices"][0]["logprobs"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda reply: reply["usage"].update(prompt_tokens=4),
            "3 tokens were sent, but the server",
        ),
        (lambda reply: [x.insert(0, x[0]) for x in echoed(reply).values()], "but 5 log-prob"),
        (lambda reply: [x.pop() for x in echoed(reply).values()], "but 3 log-prob"),
        (lambda reply: echoed(reply)["tokens"].reverse(), "sent as 5, and echoed as token_id:0"),
        (lambda reply: echoed(reply).update(token_logprobs=[None] * 4), "left out"),
        (lambda reply: echoed(reply).update(token_logprobs=[3.5] * 4), "3.5 is no log-prob"),
        (lambda reply: echoed(reply).update(token_logprobs=[np.nan] * 4), "nan is no log-prob"),
        (lambda reply: reply["choices"][0].update(logprobs=None), "does not hold the prompt's"),
        (lambda reply: reply.clear(), "does not hold the prompt's"),
    ],
)
def test_a_reply_that_is_not_about_the_tokens_sent_is_refused(spoil, message):
    def answer(body, headers):
        spoil(reply := like_vllm(body, headers))
        return reply

    with serving(answer) as url, pytest.raises(ValueError, match=f"prompt 0, in .*{message}"):
        research.score(url, [[5, 6, 7]])


def test_failures_have_a_cause_and_a_status(tmp_path, capsys):
    (prompts := tmp_path / "prompts.json").write_text("[5, 6]")

    def fails(url, *flags):
        return main(["score", str(prompts), "--model", url, *flags]), capsys.readouterr().err

    for reply, status, cause in [
        ((400, {"error": "too long"}), 2, "too long"),
        ((503, {"error": "draining"}), 1, "draining"),
        (b"<html>", 2, "did not answer in JSON"),
    ]:
        with serving(lambda *_, reply=reply: reply) as url:
            actual, said = fails(url)
        assert (actual, cause in said) == (status, True), said
    assert [fails(url.replace("http", kind))[0] for kind in ("http", "grpc", "ftp")] == [1, 1, 2]
    with serving(like_vllm, models=["one", "two"]) as url:
        assert "Choose one" in fails(url)[1]
        assert fails(f"{url},model=two")[0] == 0
        assert "carries no traces" in fails(f"{url},model=two", "--trace")[1]


def test_a_key_is_sent_and_never_shown(tmp_path):
    (file := tmp_path / "key").write_text("\ufeff0123\r\n")

    def answer(body, headers):
        return like_vllm(body, headers) if headers["Authorization"] == "Bearer 0123" else (401, {})

    with serving(answer) as url:
        assert research.score(f"{url},api_key=0123", [[5, 6]]).name == url
        assert research.score(f"{url},api-key-file={file}", [[5, 6]]).scores
    tier = 'kv_tiers=["valkey://me:0123@127.0.0.1:1"]'
    assert as_source(f"nano,{tier}").name == 'nano,kv_tiers=["valkey://127.0.0.1:1"]'


def test_a_name_s_options_replace_the_flags():
    drafts = '{"method": "mtp", "num_speculative_tokens": 2}'
    name = f"nano,speculative_config={drafts},max-num-seqs=3,enable_prefix_caching=false"
    settings = as_source(name, {"max_num_seqs": 9, "dtype": "float32"}).settings
    assert (settings.max_num_seqs, settings.dtype) == (3, "float32")
    assert (settings.speculation.tokens, settings.enable_prefix_caching) == (2, False)
