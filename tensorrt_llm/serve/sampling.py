"""From a request's fields to the engine's `SamplingParams`."""

from collections.abc import Mapping
from typing import Any

from tensorrt_llm._torch.sampling.logit_bias import LogitBias
from tensorrt_llm.config.sampling_params import GuidedDecodingParams, SamplingParams
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.serve.protocol import GenerationRequest
from tensorrt_llm.serve.service import Service

_SAME_NAMES = GenerationRequest.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()


def sampling_params(request: GenerationRequest, service: Service, **own: Any) -> SamplingParams:
    """`own` are the fields that the route decides."""
    fields = {name: getattr(request, name) for name in _SAME_NAMES}
    fields |= {name: x for name, x in service.sampling_defaults.items() if name not in request.model_fields_set}
    if request.response_format.json_schema:
        fields["guided_decoding"] = GuidedDecodingParams(json=request.response_format.json_schema.schema_)
    elif request.response_format.type == "json":
        fields["guided_decoding"] = GuidedDecodingParams(json=request.response_format.schema_)
    elif request.response_format.type == "json_object":
        fields["guided_decoding"] = GuidedDecodingParams(json_object=True)
    if request.logit_bias:
        fields["logits_processor"] = _biasing(request.logit_bias, service.engine.vocab_size)
    try:
        return SamplingParams(**fields | own, _packs_logprobs=True)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from error


def _biasing(bias: Mapping[int, float], vocab_size: int) -> LogitBias:
    if max(bias) >= vocab_size:
        raise InvalidRequestError(f"logit_bias has token id {max(bias)} but the model's ids end at {vocab_size - 1}")
    return LogitBias(bias)
