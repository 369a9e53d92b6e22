"""From a step's logits to each sequence's next token and log probabilities. A failure ends only its own request."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.sampling.draw import Draw, choose_tokens
from tensorrt_llm._torch.sampling.logit_bias import LogitBias
from tensorrt_llm._torch.sampling.logprobs import logprob_table, positions_of, rows_at_once
from tensorrt_llm._torch.sampling.penalties import PenalizedRow, apply_penalties
from tensorrt_llm._torch.sampling.state import SamplingState, TokenDetails
from tensorrt_llm._torch.sampling.transfer import Transfer
from tensorrt_llm.errors import GpuError, InvalidRequestError

GPU_ERRORS = (GpuError, torch.AcceleratorError)  # A GPU stays in error, so these are no one request's.


class Sampled(NamedTuple):
    """Each by the index of its sequence. The token of one that has an error means nothing."""

    token_ids: list[int]
    details: dict[int, TokenDetails]
    errors: dict[int, BaseException]


class Samples:
    """Making it enqueues the work on the logits' device. `token_ids` stay there, and `read` gives the host's copies."""

    def __init__(self, logits: Tensor, rows: list[int] | None, states: list[SamplingState], transfer: Transfer) -> None:
        """Each state samples from its row of logits [rows, vocab], or with no `rows` from the first ones in turn."""
        self._parts: list[_Group | Exception] = []
        self._errors: dict[int, BaseException] = {}  # Of logits processors.
        self._device, self._transfer, size = logits.device, transfer, rows_at_once(logits)
        for at in range(0, len(states), size):
            group = states[at : at + size]
            raw = logits[at : at + len(group)] if rows is None else _some_rows(logits, rows[at : at + size])
            self._add(raw, self._processed(raw, group, at), group)

    @property
    def token_ids(self) -> Tensor:
        failed = torch.zeros(1, dtype=torch.long, device=self._device)
        return torch.cat([part.token_ids if isinstance(part, _Group) else failed for part in self._parts])

    def read(self) -> Sampled:
        """Once the transfer has been waited for."""
        sampled = Sampled([], {}, {})
        for part in self._parts:
            if isinstance(part, _Group):
                part.read_into(sampled)
            else:
                sampled.errors[len(sampled.token_ids)] = part
                sampled.token_ids.append(0)
        sampled.errors.update(self._errors)
        return sampled

    def _processed(self, logits: Tensor, states: list[SamplingState], first: int) -> Tensor:
        """Log probabilities and logits are reported after the logits processors, and before all else."""
        if not (rows := [row for row, state in enumerate(states) if state.processors]):
            return logits
        logits, gpu = logits.clone(), runtime.gpu_index(logits.device)
        stream = None if gpu is None else runtime.current_stream(gpu)
        for row in rows:
            state = states[row]
            try:
                own = logits[row].clone()  # A view would show a processor the other requests' logits.
                for processor in state.processors:
                    history = [] if isinstance(processor, LogitBias) else [list(state.token_ids)]
                    processor(state.request_id, own.view(1, 1, -1), history, stream, None)
                logits[row] = own
            except GPU_ERRORS:
                raise
            except BaseException as error:  # noqa: BLE001 - this runs users' code, and its request gets the error.
                self._errors[first + row] = error
        return logits

    def _add(self, raw: Tensor, processed: Tensor, states: list[SamplingState]) -> None:
        """All together, since each torch call waits for the GIL. If that fails, one at a time finds the fault."""
        draws = [Draw(row, state.params, state.random.random()) for row, state in enumerate(states) if state.random]
        if isinstance(whole := self._try_group(raw, processed, states, draws), _Group):
            return self._parts.append(whole)
        for row, state in enumerate(states):
            own = [draw._replace(row=0) for draw in draws if draw.row == row]
            self._parts.append(self._try_group(raw[row : row + 1], processed[row : row + 1], [state], own))
        return None

    def _try_group(
        self, raw: Tensor, processed: Tensor, states: list[SamplingState], draws: list[Draw]
    ) -> "_Group | Exception":
        try:
            return _Group(raw, processed, states, draws, self._transfer)
        except GPU_ERRORS:
            raise
        except Exception as error:  # noqa: BLE001 - the request that caused it gets it.
            return error


class _Group:
    """Rows that are sampled together."""

    def __init__(
        self, raw: Tensor, processed: Tensor, states: list[SamplingState], draws: list[Draw], transfer: Transfer
    ) -> None:
        self._states = states
        special = {row: state for row, state in enumerate(states) if not state.is_plain}
        self.token_ids, best = choose_tokens(_constrained(processed, special) if special else processed, draws)
        forced = [(row, s.first_token) for row, s in special.items() if s.first_token is not None and s.is_first]
        if forced:
            rows, token_ids = runtime.upload(torch.tensor(forced), raw.device).T
            self.token_ids[rows] = token_ids
        self._chosen = transfer.add(self.token_ids), transfer.add(best)

        # A prompt's logprobs come from the logits before the processors.
        wanted: dict[tuple[bool, int, bool], list[int]] = defaultdict(list)
        for row, state in special.items():
            params = state.params
            if params.prompt_logprobs is not None and state.is_first:
                wanted[True, params.prompt_logprobs, params._packs_logprobs].append(row)
            if state.wants_logprob:
                wanted[False, params.logprobs or 0, params._packs_logprobs].append(row)
        self._logprobs = []
        for (of_prompt, top, packed), some in wanted.items():
            logits, targets = (_some_rows(x, some) for x in (raw if of_prompt else processed, self.token_ids))
            self._logprobs.append((some, of_prompt, packed, transfer.add(logprob_table(logits, targets, top))))
        self._logit_rows = [row for row, state in special.items() if state.params.return_generation_logits]
        self._logits = transfer.add(_some_rows(processed, self._logit_rows)) if self._logit_rows else None

    def read_into(self, sampled: Sampled) -> None:
        first, (token_ids, best) = len(sampled.token_ids), (each().tolist() for each in self._chosen)
        sampled.token_ids.extend(token_ids)
        if not math.isfinite(sum(best)):
            sampled.errors.update(
                {at: _error(score) for at, score in enumerate(best, first) if not math.isfinite(score)}
            )
        details: dict[int, TokenDetails] = defaultdict(TokenDetails)
        for rows, of_prompt, packed, copied in self._logprobs:
            table = copied()
            for row, position, logprob in zip(rows, positions_of(table, packed), table[:, 1].tolist(), strict=True):
                own = details[first + row]
                if of_prompt:
                    own.prompt_logprobs = position
                else:
                    own.logprob, own.logprobs = logprob, None if self._states[row].params.logprobs is None else position
        for row, logits in zip(self._logit_rows, self._logits() if self._logits else (), strict=True):
            details[first + row].logits = logits.clone()  # A view would keep the other requests' logits.
        sampled.details.update(details)


def _some_rows(x: Tensor, rows: list[int]) -> Tensor:
    return x.index_select(0, runtime.upload(torch.tensor(rows), x.device))


def _constrained(logits: Tensor, states: dict[int, SamplingState]) -> Tensor:
    """After penalties, bans and grammars."""
    penalized = [PenalizedRow(row, s.penalties, s.token_ids, s.counts) for row, s in states.items() if s.penalties]
    masks = {row: state.guide.allowed(logits.shape[1]) for row, state in states.items() if state.guide}
    if penalized:
        apply_penalties(logits := logits.clone(), penalized)
    if masks:
        allowed = numpy.ones(logits.shape, bool)
        allowed[list(masks)] = list(masks.values())
        logits = logits.where(runtime.upload(torch.from_numpy(allowed), logits.device), -math.inf)
    return logits


def _error(best_score: float) -> Exception:
    if best_score == -math.inf:
        return InvalidRequestError(
            "every token is ruled out by bad words, min_tokens, guided decoding or a logits processor; loosen one"
        )
    return ValueError(
        "the logits hold NaN or infinity; if values overflow float16, try dtype='bfloat16' or 'float32' for the "
        "model, and KvCacheConfig(dtype='bfloat16') for the cache"
    )
