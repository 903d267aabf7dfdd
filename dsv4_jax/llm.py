"""Defines `LLM`, the synchronous API, which loads a model and then generates, chats and scores."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import Any, Self

import jax
from rich import progress
from rich.console import Console

from dsv4_jax.checkpoint.hub import find_tokenizer
from dsv4_jax.config.kv_transfer import PRODUCER
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.vllm import translate
from dsv4_jax.engine import limits
from dsv4_jax.engine.adapters import AdapterLibrary, Lora, LoraArg
from dsv4_jax.engine.compiled_params import CompiledParams
from dsv4_jax.engine.core import Engine
from dsv4_jax.engine.metrics import Metric
from dsv4_jax.engine.request import Request
from dsv4_jax.families.registry import release_format
from dsv4_jax.outputs import ChatOutput, ReplayArg, RequestOutput, Score, TraceLevel, replays_for
from dsv4_jax.runtime.device import Device
from dsv4_jax.runtime.hosts import Hosts
from dsv4_jax.runtime.hosts.leader import Leader
from dsv4_jax.runtime.jax_setup import checked_devices
from dsv4_jax.runtime.runner import Runner
from dsv4_jax.runtime.sleep import WEIGHTS
from dsv4_jax.runtime.startup import free_dropped_engines, load_worker, open_model
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.text.chat import Message, Thinking, Tool
from dsv4_jax.text.chat.messages import read_conversation
from dsv4_jax.text.chat.replies import as_message
from dsv4_jax.text.formats import ChatEncoder, ChatFormat, ChatPrompt
from dsv4_jax.text.prompts import PromptType, as_batch, read_pairs, read_prompt
from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.tiers import Tier, Tiers

ParamsArg = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads a model and runs requests on it. The keywords are the fields of `Settings`.

    Use it from one thread. A bad request raises ValueError before any of its batch is queued.
    """

    _engine: Engine | None  # None once it is closed

    def __init__(
        self,
        model: str | os.PathLike[str] = "nano",
        *,
        devices: Sequence[jax.Device] | None = None,  # those of the mesh; by default JAX's first
        **keywords: Any,
    ) -> None:
        settings = Settings(**translate({"model": model, **keywords}))
        devices = checked_devices(devices, settings)
        checkpoint = open_model(settings)
        tokenizer = find_tokenizer(settings.tokenizer, checkpoint.folder)
        chat_format = release_format(checkpoint.config.family, checkpoint.config_json)
        self._configure(settings, chat_format, checkpoint.default_sampling)
        tiers = [Tier.open(spec) for spec in settings.kv_tiers or ()]

        if settings.nnodes > 1:
            leader = Leader(settings, checkpoint)
            runner = Runner(leader, capacity := leader.capacity)
        else:
            worker, capacity = load_worker(settings, checkpoint, devices=devices)
            runner = Runner(Hosts(worker), capacity)
        self.engine = Engine(runner, capacity, self._keyed(tiers, runner), tokenizer, settings.seed)
        self.engine.metrics.loading_seconds = runner.hosts.worker.loading_seconds

    @classmethod
    def from_engine(
        cls, engine: Engine, settings: Settings, chat_format: ChatFormat, sampling: dict[str, Any]
    ) -> Self:
        """Wraps an existing engine, which may run on any `Device`."""
        llm = cls.__new__(cls)
        llm._configure(settings, chat_format, sampling)
        llm.engine = engine
        return llm

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights, the pools and the compiled programs. Open streams end as aborted."""
        if self._engine is None:
            return
        if not self._engine.idle:
            self._engine.reset()
        self._engine.runner.close()
        self._engine = None
        free_dropped_engines()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ValueError("This LLM has been closed.")
        return self._engine

    @engine.setter
    def engine(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def max_model_len(self) -> int:
        """Returns the most tokens that a prompt and its output may have together."""
        return self.engine.capacity.max_model_len

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: ParamsArg = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoraArg = None,
    ) -> list[RequestOutput]:
        """Returns one output for each prompt, in order. `use_tqdm` shows a progress bar."""
        requests = self._prepare(as_batch(prompts), sampling_params, lora_request)
        self._complete(requests, "Generating", use_tqdm)
        return [request.output() for request in requests]

    def score(
        self,
        contexts: PromptType | Iterable[PromptType],
        continuations: PromptType | Iterable[PromptType],
        *,
        use_tqdm: bool = True,
        top_logprobs: int = 0,
        trace: TraceLevel = False,
        replay: ReplayArg = None,
        lora_request: LoraArg = None,
    ) -> list[Score]:
        """Returns the log-probabilities of each continuation's tokens after its context.

        A single context serves every continuation. `replay` has a trace for each continuation,
        whose experts and picks replace the model's own.
        """
        options = top_logprobs, trace, replay, lora_request
        requests = self.prepare_scoring(contexts, continuations, *options)
        self._complete(requests, "Scoring", use_tqdm)
        return [request.score() for request in requests]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsArg = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        cache_salt: str | None = None,
        lora_request: LoraArg = None,
    ) -> list[ChatOutput]:
        """Writes the next message of a conversation, or of each in a list of them.

        An output's `text` is as the model wrote it, and `messages` has it parsed.
        """
        several = isinstance(messages, Sequence) and messages and isinstance(messages[0], list)
        conversations: Any = messages if several else [messages]
        ending = {"add_generation_prompt": add_generation_prompt}
        ending["continue_final_message"] = continue_final_message
        options = tools, tool_choice, chat_template_kwargs
        chats = [self._chat_prompt(each, *options, **ending) for each in conversations]
        all_params = self._each_params(sampling_params, len(chats))
        outputs = self.generate(
            [chat.as_prompt(cache_salt) | {"prompt": chat.text} for chat in chats],
            [chat.constrain(params) for chat, params in zip(chats, all_params, strict=True)],
            use_tqdm=use_tqdm,
            lora_request=lora_request,
        )
        return [_chat_output(*pair) for pair in zip(chats, outputs, strict=True)]

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> dict[str, Any]:
        """Returns the prompt that `chat` sends, in the form that `generate` and `stream` take."""
        ending = {"add_generation_prompt": add_generation_prompt}
        ending["continue_final_message"] = continue_final_message
        chat = self._chat_prompt(messages, tools, None, chat_template_kwargs, **ending)
        return {"prompt": chat.text, "prompt_token_ids": chat.tokens}

    def stream(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: Lora = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yields one prompt's output as it grows. Closing the iterator aborts the request."""
        (request,) = self._prepare([prompt], sampling_params, lora_request)

        def outputs() -> Generator[RequestOutput, None, None]:
            with closing(self.engine.run([request])) as steps:
                for updated in steps:
                    if request in updated and not request.finished:
                        yield request.output()
            yield request.output()

        return outputs()

    def reset_prefix_cache(self) -> bool:
        """Empties the device's prefix cache, but not the tiers, and returns True.

        While a stream is open, it does nothing and returns False.
        """
        if self.engine.idle:
            self.engine.forget()
        return self.engine.idle

    def update_weights(self, weights: Any, weight_version: str | None = None) -> None:
        """Swaps in a checkpoint of the same architecture, tensors by name, or a trainer's params.

        Everything is read and checked first, so after a ValueError the old weights still serve.
        Outputs call the new ones `weight_version`, which by default counts the updates.
        """
        if not self.engine.idle:
            raise ValueError("Weights cannot change in mid-request. Close the open streams first.")
        with self.updating(weights, weight_version):
            pass

    @contextmanager
    def updating(self, weights: Any, weight_version: str | None) -> Iterator[None]:
        """Stages weights, and swaps them in unless the body raises. The engine must be settled."""
        if weight_version is not None and not (isinstance(weight_version, str) and weight_version):
            raise ValueError(f"weight_version must be a string, not {weight_version!r}.")
        engine, runner = self.engine, self.engine.runner
        engine.sleep.wake_up([WEIGHTS])
        runner.stage_update(weights)
        try:
            yield
        except BaseException:
            runner.drop_update()
            raise

        def swap() -> None:
            runner.apply_update()
            engine.note_update(self._keyed(engine.tiers.tiers, runner), weight_version)

        with ThreadPoolExecutor(1) as thread:  # on a thread, Ctrl-C cannot stop the swap halfway
            thread.submit(swap).result()

    def sleep(self, level: int = 1) -> None:
        """Lends the devices' memory to others in this process, until `wake_up`.

        The KV cache is dropped. Level 1 keeps the weights in host memory. Level 2 drops them too,
        so that `update_weights` must bring all of them before the next request.
        """
        if not self.engine.idle:
            raise ValueError("It cannot sleep in mid-request. Close the open streams first.")
        self.engine.fall_asleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes back the memory of the "weights" and the "kv_cache", or of those in `tags`."""
        self.engine.sleep.wake_up(tags)

    def is_sleeping(self) -> bool:
        return bool(self.engine.sleep.tags)

    def get_weight_version(self) -> str:
        return self.engine.weight_version

    def get_tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise ValueError(
                f"{self.settings.model} has no tokenizer.json, so it works on token ids only. "
                "Name a tokenizer to use text."
            )
        return self.engine.tokenizer

    def get_metrics(self) -> list[Metric]:
        return self.engine.metrics.snapshot(self.engine.scheduler, self.engine.tiers.tiers)

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the options for a call that gives none, with generation_config.json's values."""
        return SamplingParams(**self.default_sampling)

    @cached_property
    def adapters(self) -> AdapterLibrary:
        return AdapterLibrary(self.engine.config, self.settings.adapter_room)

    @cached_property
    def chat_encoder(self) -> ChatEncoder:
        return self.chat_encoder_for(self.get_tokenizer())

    def chat_encoder_for(self, tokenizer: Tokenizer) -> ChatEncoder:
        return self._chat_format.encoder(tokenizer, self._chat_template)

    def prepare_generation(
        self, prompts: Iterable[PromptType], all_compiled: Iterable[CompiledParams]
    ) -> list[Request]:
        """Tokenises and checks prompts, and returns their requests. Any thread may call it."""
        engine, requests = self.engine, []
        for prompt, compiled in zip(prompts, all_compiled, strict=True):
            kept = partial(limits.kept_length, params=compiled.params, capacity=engine.capacity)
            tokenized = read_prompt(prompt, self.get_tokenizer, kept_length=kept)
            if self.settings.kv_role == PRODUCER:  # a router need not mark what it sends here
                compiled = compiled.handing_off()
            requests.append(engine.prepare(tokenized, compiled))
        return requests

    def prepare_scoring(
        self,
        contexts: Any,
        continuations: Any,
        top_logprobs: int,
        trace: TraceLevel,
        replay: Any,
        lora_request: LoraArg = None,
    ) -> list[Request]:
        """Returns the requests for the arguments of `score`. Any thread may call it."""
        checked_length = partial(limits.scored_length, capacity=self.engine.capacity)
        prompts = read_pairs(contexts, continuations, self.get_tokenizer, checked_length)
        replays = replays_for(replay, len(prompts))
        adapters = self.adapters.for_each(lora_request, len(prompts))
        return self.engine.prepare_all_scoring(prompts, top_logprobs, trace, replays, adapters)

    def _configure(self, settings: Settings, chat: ChatFormat, sampling: dict[str, Any]) -> None:
        self.settings = settings
        self.default_sampling = sampling  # keywords of `SamplingParams`
        self._chat_format, self._chat_template = chat, settings.read_chat_template()

    def _chat_prompt(
        self, messages: Any, tools: Any, tool_choice: Any, template_kwargs: Any, **ending: bool
    ) -> ChatPrompt:
        """Encodes one conversation. The arguments are those of `chat`."""
        thinking = Thinking.from_options(template_kwargs or {})
        conversation = read_conversation(messages, tools, tool_choice, thinking=thinking, **ending)
        return self.chat_encoder.prepare(conversation)

    def _each_params(self, sampling_params: ParamsArg, count: int) -> Sequence[SamplingParams]:
        given = self.get_default_sampling_params() if sampling_params is None else sampling_params
        all_params = given if isinstance(given, Sequence) else [given] * count
        if not all(isinstance(params, SamplingParams) for params in all_params):
            raise ValueError("sampling_params must be a SamplingParams, or a list of them.")
        if len(all_params) != count:
            raise ValueError(f"There are {count} prompts but {len(all_params)} sampling_params.")
        return all_params

    def _prepare(
        self, prompts: list[PromptType], sampling_params: ParamsArg, lora_request: LoraArg = None
    ) -> list[Request]:
        all_params = self._each_params(sampling_params, len(prompts))
        distinct = {id(params): params for params in all_params}
        compiled = {key: self.engine.compile(params) for key, params in distinct.items()}
        pairs = zip(all_params, self.adapters.for_each(lora_request, len(prompts)), strict=True)
        each = [compiled[id(params)].with_adapter(adapter) for params, adapter in pairs]
        return self.prepare_generation(prompts, each)

    def _complete(self, requests: list[Request], task_name: str, show_progress: bool) -> None:
        columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
        bar = progress.Progress(*columns, console=Console(stderr=True), disable=not show_progress)
        task = bar.add_task(task_name, total=len(requests))
        with bar, closing(self.engine.run(requests)) as steps:
            for updated in steps:
                bar.advance(task, sum(request.finished for request in updated))

    def _keyed(self, tiers: Sequence[Tier], runner: Device) -> Tiers:
        """Returns `tiers` as a `Tiers` whose keys depend on the weights that `runner` has now."""
        return Tiers(tiers, runner, runner.numerics() if tiers else b"")


def _chat_output(chat: ChatPrompt, output: RequestOutput) -> ChatOutput:
    replies = (chat.parser().push(choice.text, choice.finish_reason) for choice in output.outputs)
    return ChatOutput(**vars(output), messages=[as_message(reply) for reply in replies])
