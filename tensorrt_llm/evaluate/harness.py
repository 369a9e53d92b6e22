"""`LLM` as a model of lm-eval. Importing this registers it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorrt_llm.config.options_file import overlaid
from tensorrt_llm.config.sampling_params import SamplingParams, as_list
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.llmapi.llm import LLM

try:
    from lm_eval.__main__ import cli_evaluate as lm_eval_main
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise ImportError(f"this task needs lm-eval ({error}); install 'trtllm-nvfp4-kv[eval]'") from error

__all__ = ["HarnessLM", "lm_eval_main"]

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "skip_special_tokens")


class HarnessLM(TemplateLM):  # type: ignore[misc]
    def __init__(
        self,
        pretrained: LLM | str,
        *,
        kv_cache_dtype: str | None = None,
        kv_cache_recipe: str | None = None,
        max_gen_toks: int = 256,
        sampling_params: SamplingParams | None = None,
        truncate_prompts: bool = False,
        batch_size: object = None,
        **llm_options: Any,
    ) -> None:
        """`sampling_params` replace a task's own, but for its stop strings. The engine does its own batching.

        A prompt that does not fit in `max_seq_len` is refused. With `truncate_prompts` it loses its beginning.
        """
        super().__init__()
        cache = {name: value for name, value in (("dtype", kv_cache_dtype), ("recipe", kv_cache_recipe)) if value}
        if cache and not isinstance(llm_options.get("kv_cache_config", {}), dict):
            raise ValueError("give the cache's format in kv_cache_config, or in kv_cache_dtype, but not both")
        if isinstance(pretrained, LLM) and (cache or llm_options):
            raise ValueError("the LLM is already loaded, so its options cannot apply; pass its model's name")
        options = overlaid(llm_options, {"kv_cache_config": cache} if cache else {})
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        if self.llm.tokenizer is None:
            raise ValueError("evaluating needs a tokenizer; leave out skip_tokenizer_init")
        self.tokenizer, self.max_length = self.llm.tokenizer, self.llm.engine.max_seq_len
        self._max_gen_toks, self._params, self._truncates = max_gen_toks, sampling_params, truncate_prompts

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return str(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        if add_special_tokens is None:  # A chat template writes the start token itself.
            add_special_tokens = not (self.tokenizer.bos_token and string.startswith(self.tokenizer.bos_token))
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        params = [self._sampling_params(request.args[1]) for request in requests]
        rooms = [self.max_length - (each.max_tokens or 1) for each in params]
        if min(rooms, default=1) < 1:
            raise ValueError(
                f"the answers alone would fill max_seq_len, {self.max_length:,}; raise it, or ask for less"
            )
        prompts = [self.tok_encode(each.args[0]) or [self.prefix_token_id] for each in requests]
        if self._params and (kept := self._params.truncate_prompt_tokens):
            prompts = [each[-kept:] for each in prompts]
        prompts = self._fitted(prompts, rooms)
        answers = [each.outputs[0].text for each in self.llm.generate(prompts, params, not disable_tqdm)]
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, answer)
        return answers

    def _sampling_params(self, given: dict[str, Any]) -> SamplingParams:
        settings = dict(normalize_gen_kwargs(given, self._max_gen_toks))
        stop, max_tokens = [word for word in settings.pop("until") if word], settings.pop("max_gen_toks")
        if self._params is not None:
            return replace(self._params, stop=stop + as_list(self._params.stop))
        if settings.pop("do_sample"):
            settings.setdefault("temperature", 1.0)
        if unknown := sorted(settings.keys() - _SAMPLING):
            raise UnsupportedError(f"the task sets {', '.join(unknown)}, which is not supported; take it out")
        return SamplingParams(max_tokens=max_tokens, stop=stop, **settings)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: object
    ) -> list[tuple[float, bool]]:
        """For each (key, context, continuation): the continuation's log probability, and whether it is greedy."""
        if (longest := max((len(each[2]) for each in requests), default=0)) > self.max_length - 2:
            raise ValueError(f"a continuation has {longest:,} tokens but max_seq_len is {self.max_length:,}; raise it")
        prompts = self._fitted([context + rest for _, context, rest in requests], [self.max_length - 1] * len(requests))
        results = self.llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), not disable_tqdm)
        answers = []
        for (key, _context, rest), result in zip(requests, results, strict=True):
            rows = result.outputs[0].prompt_logprobs[-len(rest) - 1 : -1]
            scores = [row[token_id] for row, token_id in zip(rows, rest, strict=True)]
            answers.append((sum(each.logprob for each in scores), all(each.rank == 1 for each in scores)))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, answers[-1])
        return answers

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            token_ids = self.tok_encode(request.args[0], add_special_tokens=False)
            windows = get_rolling_token_windows(token_ids, self.prefix_token_id, self.max_length - 2, 1)
            pairs = map(make_disjoint_window, windows)
            scores = self._loglikelihood_tokens([(None, context, rest) for context, rest in pairs], True)
            totals.append(sum(logprob for logprob, _ in scores))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def _fitted(self, prompts: list[list[int]], rooms: list[int]) -> list[list[int]]:
        excess = [len(prompt) - room for prompt, room in zip(prompts, rooms, strict=True) if len(prompt) > room]
        if excess and not self._truncates:
            raise ValueError(
                f"{len(excess):,} of {len(prompts):,} prompts need a max_seq_len of up to "
                f"{self.max_length + max(excess):,}, but it is {self.max_length:,}; raise it, or lower num_fewshot. "
                "To cut their beginnings, give trtllm-eval --max_input_length, or HarnessLM truncate_prompts=True"
            )
        return [prompt[-room:] for prompt, room in zip(prompts, rooms, strict=True)]


register_model("trtllm-nvfp4")(HarnessLM)  # lm-eval's own "trtllm" drives NVIDIA's package.
