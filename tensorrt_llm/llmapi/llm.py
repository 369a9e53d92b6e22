"""`LLM`: load a model, and generate from it."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Sequence
from os import PathLike
from typing import Any, Self

import torch
from tqdm import tqdm

from tensorrt_llm._torch.engine import Engine, load_engine, load_model
from tensorrt_llm._torch.loading.model import Model
from tensorrt_llm.config.disaggregation import DisaggregatedParams
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.config.lora import LoRARequest
from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.errors import InvalidRequestError, RequestError, UnsupportedError
from tensorrt_llm.llmapi.chat.offline import add_messages, read_conversation
from tensorrt_llm.llmapi.chat.prompts import ChatPrompter
from tensorrt_llm.llmapi.inputs import Prompt, is_batch, make_request
from tensorrt_llm.llmapi.outputs import RequestOutput
from tensorrt_llm.logger import logger

_SECONDS_BEFORE_PROGRESS_BAR = 1.0
BatchDisaggregatedParams = DisaggregatedParams | Sequence[DisaggregatedParams | None] | None
BatchLoRARequest = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model with its KV cache. docs/api.md lists the further keywords. Any thread may call its methods."""

    def __init__(
        self,
        model: str | PathLike[str],
        tokenizer: Any = None,
        tokenizer_mode: str = "auto",
        skip_tokenizer_init: bool = False,
        trust_remote_code: bool = False,
        tensor_parallel_size: int = 1,
        dtype: str | torch.dtype = "auto",
        revision: str | None = None,
        tokenizer_revision: str | None = None,
        **kwargs: Any,
    ) -> None:
        named = {
            "model": model,
            "tokenizer": tokenizer,
            "skip_tokenizer_init": skip_tokenizer_init,
            "trust_remote_code": trust_remote_code,
            "tensor_parallel_size": tensor_parallel_size,
            "dtype": dtype,
            "revision": revision,
            "tokenizer_revision": tokenizer_revision,
        }
        if tokenizer_mode != "auto":  # transformers has one tokenizer for each model, so this gets a log line.
            named["tokenizer_mode"] = tokenizer_mode
        if kwargs.get("max_num_tokens") is None:  # Setting it fixes the size of prefill chunks.
            kwargs.pop("max_num_tokens", None)
        args = LlmArgs.model_validate(named | kwargs)
        loaded = load_model(args)
        try:
            self._start(load_engine(args, loaded), owns_model=True)
        except BaseException:
            loaded.release()
            raise

    def _start(self, engine: Engine, owns_model: bool = False) -> None:
        self._owns_model = owns_model
        self.args = engine.args
        self.tokenizer = engine.tokenizer
        self._engine: Engine | None = engine
        self._request_ids = itertools.count(1)
        self._prompters: dict[str | None, ChatPrompter] = {}  # The latest one, by its template.

    @classmethod
    def on_model(cls, model: Model, args: LlmArgs) -> Self:
        """An LLM on weights that are already loaded."""
        llm = object.__new__(cls)
        llm._start(load_engine(args, model))
        return llm

    def generate(
        self,
        inputs: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: BatchLoRARequest = None,
        *,
        cache_salt: str | Sequence[str | None] | None = None,
        disaggregated_params: BatchDisaggregatedParams = None,
        **unsupported: Any,
    ) -> Any:
        """A RequestOutput for one prompt, and a list of them for a list.

        If any prompt is invalid, none starts. If one fails later, the others finish, and the RequestError
        carries all the outputs.
        """
        prompts: Any = inputs if is_batch(inputs) else [inputs]
        params = _for_each(prompts, "sampling_params", sampling_params)
        salts = _for_each(prompts, "cache_salt", cache_salt)
        outputs = self._submit(prompts, params, salts, False, disaggregated_params, lora_request, unsupported)
        errors = []
        try:
            quiet = not use_tqdm or len(outputs) < 2
            for output in tqdm(outputs, "Processed requests", disable=quiet, delay=_SECONDS_BEFORE_PROGRESS_BAR):
                try:
                    output.result()
                except RequestError as error:
                    errors.append(error)
        except BaseException:  # Such as Ctrl-C: nobody is left to read the answers.
            for output in outputs:
                output.abort()
            raise
        if errors:
            errors[0].outputs = outputs
            raise errors[0]
        return outputs if is_batch(inputs) else outputs[0]

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: BatchLoRARequest = None,
        *,
        chat_template: str | None = None,
        cache_salt: str | Sequence[str | None] | None = None,
        **options: Any,
    ) -> Any:
        """`generate`, for one conversation or a list of them. `options` are fields of Chat Completions, as `tools`."""
        if not isinstance(messages, list | tuple):
            raise InvalidRequestError(f"messages is a {type(messages).__name__} but must be a list of messages")
        is_one = not (messages and isinstance(messages[0], list | tuple))
        chats, engine = [messages] if is_one else messages, self.engine
        prompter = self._prompters.get(chat_template) or ChatPrompter(engine, chat_template)
        self._prompters = {chat_template: prompter}
        salts, prompts = _for_each(chats, "cache_salt", cache_salt), []
        for chat, params, salt in zip(chats, _for_each(chats, "sampling_params", sampling_params), salts, strict=True):
            conversation, pictures = read_conversation(chat, options, engine, salt)
            prompts.append(prompter.prepare(conversation, params or SamplingParams(), pictures))
        inputs, each_params, replies = zip(*prompts, strict=True)
        results = self.generate(inputs, each_params, use_tqdm, lora_request, cache_salt=salts)
        for result, reply in zip(results, replies, strict=True):
            add_messages(result, reply, engine)
        return results[0] if is_one else results

    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
        *,
        lora_request: LoRARequest | None = None,
        cache_salt: str | None = None,
        disaggregated_params: DisaggregatedParams | None = None,
        **unsupported: Any,
    ) -> RequestOutput:
        """Starts one request and returns at once. With `streaming`, iterating gives it token by token."""
        extras = [disaggregated_params], [lora_request], unsupported
        return self._submit([inputs], [sampling_params], [cache_salt], streaming, *extras)[0]

    def get_stats(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """One dict for each step since the last call, up to the latest 1,000."""
        if not self.args.enable_iter_perf_stats:
            logger.warning("There are no statistics, because enable_iter_perf_stats is off")
            return []
        return self.engine.take_stats(timeout)

    async def get_stats_async(self, timeout: float | None = 2) -> AsyncIterator[dict[str, Any]]:
        """Yields each step's dict until the engine is idle, or silent for `timeout` seconds."""
        while stats := await asyncio.to_thread(self.get_stats, timeout):
            for each in stats:
                yield each

    def shutdown(self) -> None:
        """Cancels all requests, and frees the model and the cache."""
        engine, self._engine, self._prompters = self._engine, None, {}
        if engine is not None:
            engine.shutdown()
            if self._owns_model:
                engine.model.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def engine(self) -> Engine:
        """For the package's own server and tools. Like `prepare_requests` and `on_model`, it may change."""
        if self._engine is None:
            raise RuntimeError("this LLM has been shut down; make a new one")
        return self._engine

    def _submit(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams | None],
        salts: Sequence[str | None],
        streaming: bool,
        phases: BatchDisaggregatedParams,
        loras: BatchLoRARequest,
        unsupported: dict[str, Any],
    ) -> list[RequestOutput]:
        if given := [name for name, value in unsupported.items() if value is not None]:
            raise UnsupportedError(f"{', '.join(given)} is not supported when generating; leave it out")
        outputs, start = self.prepare_requests(prompts, params, salts, streaming, phases, loras)
        start()
        return outputs

    def prepare_requests(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams | None],
        salts: Sequence[str | None],
        streaming: bool,
        phases: BatchDisaggregatedParams = None,
        loras: BatchLoRARequest = None,
    ) -> tuple[list[RequestOutput], Callable[[], None]]:
        """Does all that takes time or can be refused. Returns the outputs, and what starts their requests."""
        engine = self.engine
        requests = []
        extras = _for_each(prompts, "disaggregated_params", phases), _for_each(prompts, "lora_request", loras)
        for index, (prompt, each, salt, phase, lora) in enumerate(zip(prompts, params, salts, *extras, strict=True)):
            try:
                requests.append(
                    make_request(engine, next(self._request_ids), prompt, each, streaming, salt, phase, lora)
                )
            except InvalidRequestError as error:
                if len(prompts) > 1:
                    error.args = (f"prompt {index} of the batch: {error}",)
                raise
        cancel = engine.canceller()
        outputs = [RequestOutput(text, request, cancel) for text, request in requests]
        return outputs, lambda: engine.submit([request for _, request in requests])


def _for_each(prompts: Sequence[Prompt], name: str, given: Any) -> Sequence[Any]:
    values = given if isinstance(given, list | tuple) else [given] * len(prompts)
    if len(values) != len(prompts):
        raise InvalidRequestError(f"there are {len(prompts)} prompts but {len(values)} {name}")
    return values
