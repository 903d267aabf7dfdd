"""Ways to send a case. Each raises if the server does not do as it should."""

import http.client
import json
import time
from contextlib import closing
from random import Random
from typing import Any

import grpc
from smg_grpc_proto import vllm_engine_pb2, vllm_engine_pb2_grpc

from dsv4_jax.client import Client
from scripts.soak.cases import Answer, Case, own_logprobs, params_for
from scripts.soak.process import PATIENCE_SECONDS, ServerProcess

MALFORMED = [
    {"prompt": []},
    {"prompt": [-1]},
    {"prompt": [1024]},
    {"prompt": {"a": 1}},
    {"max_tokens": 10**9},
    {"n": 10**6},
    {"temperature": -1},
    {"logprobs": 1000},
    {"stop": [""]},
    {"structured_outputs": {"regex": "("}},
    {"temprature": 1},
]
ENDLESS = {"max_tokens": 1000, "ignore_eos": True}


def expect(actual: Any, expected: Any) -> None:
    if actual != expected:
        raise AssertionError(f"Got {actual!r}, not {expected!r}.")


class Callers:
    def __init__(self, server: ServerProcess) -> None:
        self._host = server.url.removeprefix("http://")
        self._client = Client(server.target, timeout=PATIENCE_SECONDS)
        self._engine = vllm_engine_pb2_grpc.VllmEngineStub(grpc.insecure_channel(server.target))

    def good(self, case: Case, rng: Random) -> None:
        ways = [self._completion, self._vllm_engine, self._generate, self._score]
        if case.messages:
            ways += [self._chat_completion, self._chat]
        if case.messages and not {"n", "stop"} & case.options.keys():
            ways += [self._response, self._message]
        rng.choice(ways)(case, rng.random() < 0.5)

    def cancelled(self, case: Case, rng: Random) -> None:
        """At any stage, from the queue to decoding."""
        patience, stream = rng.random() ** 2, rng.random() < 0.5
        if rng.random() < 0.5:
            with closing(
                self._send("/v1/completions", {"prompt": case.tokens, "stream": stream} | ENDLESS)
            ):
                time.sleep(patience)
            return
        by_deadline = rng.random() < 0.5
        call = self._vllm_call(case.tokens, ENDLESS, stream, patience if by_deadline else None)
        time.sleep(patience)
        if not by_deadline:
            call.cancel()
        expect(call.code(), grpc.StatusCode["DEADLINE_EXCEEDED" if by_deadline else "CANCELLED"])

    def malformed(self, case: Case, rng: Random) -> None:
        if rng.random() < 0.3:
            bad = rng.choice([{"n": 10**6}, {"top_p": 2}, {"stop_token_ids": [1024]}])
            call = self._vllm_call(case.tokens, bad, True, PATIENCE_SECONDS)
            expect(call.code(), grpc.StatusCode.INVALID_ARGUMENT)
            return
        body = json.dumps({"prompt": case.tokens} | rng.choice(MALFORMED))
        cut = rng.randrange(len(body)) if rng.random() < 0.2 else None
        with closing(self._send("/v1/completions", body[:cut])) as connection:
            expect(connection.getresponse().status, 400)

    def _completion(self, case: Case, stream: bool) -> None:
        body = {"prompt": case.tokens, "logprobs": 0, "return_token_ids": True, **case.options}
        answer: Answer = [([], []) for _ in case.answer]
        for piece in self._choices("/v1/completions", body, stream):
            tokens, logprobs = answer[piece["index"]]
            tokens += piece["token_ids"]
            logprobs += piece["logprobs"]["token_logprobs"]
        expect(answer, case.answer)

    def _chat_completion(self, case: Case, stream: bool) -> None:
        body = {"messages": case.messages, "logprobs": True, "return_token_ids": True}
        answer: Answer = [([], []) for _ in case.answer]
        for piece in self._choices("/v1/chat/completions", body | case.options, stream):
            if piece.get("token_ids"):
                tokens, logprobs = answer[piece["index"]]
                tokens += piece["token_ids"]
                logprobs += [each["logprob"] for each in piece["logprobs"]["content"]]
        expect(answer, case.answer)

    def _response(self, case: Case, stream: bool) -> None:
        body = {"input": case.messages, **case.options}
        body["max_output_tokens"] = body.pop("max_tokens")
        last = self._post("/v1/responses", body, stream)[-1]
        (item,) = last.get("response", last)["output"]
        expect(item["content"][0]["text"], case.text)

    def _message(self, case: Case, stream: bool) -> None:
        events = self._post("/v1/messages", {"messages": case.messages, **case.options}, stream)
        blocks = [event.get("delta", {}) for event in events] if stream else events[0]["content"]
        expect("".join(block.get("text", "") for block in blocks), case.text)

    def _vllm_engine(self, case: Case, stream: bool) -> None:
        options = case.options | {"logprobs": 0, "skip_special_tokens": True}
        options |= options.pop("structured_outputs", {})
        call = self._vllm_call(case.tokens, options, stream, PATIENCE_SECONDS)
        endings = [each.complete for each in call if each.HasField("complete")]
        endings.sort(key=lambda ending: ending.index)
        answer = [(list(it.output_ids), list(it.output_logprobs.token_logprobs)) for it in endings]
        expect(answer, case.answer)

    def _generate(self, case: Case, stream: bool) -> None:
        asked = case.tokens, params_for(case.options)
        *_, output = self._client.stream(*asked) if stream else [self._client.generate(*asked)]
        expect([own_logprobs(choice) for choice in output.outputs], case.answer)

    def _chat(self, case: Case, stream: bool) -> None:
        asked = case.messages, params_for(case.options)
        *_, output = self._client.stream_chat(*asked) if stream else [self._client.chat(*asked)]
        expect([own_logprobs(choice) for choice in output.outputs], case.answer)

    def _score(self, case: Case, stream: bool) -> None:
        scores = self._client.score(case.tokens, [tokens for tokens, _ in case.answer])
        expect([(it.token_ids.tolist(), it.logprobs.tolist()) for it in scores], case.answer)

    def _vllm_call(
        self, tokens: list[int], options: dict, stream: bool, timeout: float | None
    ) -> Any:
        request = vllm_engine_pb2.GenerateRequest(
            tokenized={"input_ids": tokens}, sampling_params=options, stream=stream
        )
        return self._engine.Generate(request, timeout=timeout)

    def _choices(self, path: str, body: dict, stream: bool) -> list[dict]:
        return [choice for event in self._post(path, body, stream) for choice in event["choices"]]

    def _post(self, path: str, body: dict, stream: bool) -> list[dict]:
        with closing(self._send(path, body | {"stream": stream})) as connection:
            response = connection.getresponse()
            lines = response.read().splitlines()
        expect(response.status, 200)
        events = [line.removeprefix(b"data: ") for line in lines]
        return [json.loads(event) for event in events if event.startswith(b"{")]

    def _send(self, path: str, body: dict | str) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self._host, timeout=PATIENCE_SECONDS)
        connection.request("POST", path, body if isinstance(body, str) else json.dumps(body))
        return connection
