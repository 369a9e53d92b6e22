"""The settings of disaggregated serving: an engine's, and a request's."""

from dataclasses import dataclass
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import PositiveInt, field_validator, model_validator

from tensorrt_llm.config.without_effect import CacheTransceiverTuning

REQUEST_TYPES = ("context_only", "generation_only", "context_and_generation")
Identity = dict[str, str]  # All that must be equal for one engine to read another's pages.


def first_difference(ours: Identity, theirs: Identity) -> str:
    """Only the first, since the later ones mostly follow from it."""
    for name, value in ours.items():
        if theirs.get(name) != value:
            remedy = "kv_cache_config.calibration_file" if name == "calibration" else "one"
            return f"the {name} is {value!r} here but {theirs.get(name)!r} there; give both engines the same {remedy}"
    return ""


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        wrong = ValueError(f"the address {text!r} must be host:port, as in 10.0.0.5:9001 or [::1]:9001")
        try:
            parts = urlsplit(f"//{text}")
            host, port = parts.hostname, parts.port
            (host or "").encode("idna")
        except ValueError as error:
            raise wrong from error
        if not (host and port) or parts.netloc != text or "@" in text or " " in text:
            raise wrong
        return cls(host, port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class CacheTransceiverConfig(CacheTransceiverTuning):
    """docs/scaling.md describes each. Engines with neither `listen` nor `peers` find each other on one machine."""

    backend: Literal["DEFAULT", "UCX", "NIXL", "MOONCAKE", "MPI"] | None = None  # None is off.
    kv_transfer_timeout_ms: PositiveInt = 60_000
    listen: str | None = None  # Where a context engine offers its pages.
    peers: list[str] = []  # noqa: RUF012 - pydantic copies it. All that a generation engine may connect to.

    @field_validator("backend", mode="before")
    @classmethod
    def _as_upper_case(cls, backend: object) -> object:
        return backend.upper() if isinstance(backend, str) else backend

    @field_validator("listen", "peers")
    @classmethod
    def _check_addresses(cls, given: str | list[str] | None) -> str | list[str] | None:
        for address in [given] if isinstance(given, str) else given or ():
            Address.parse(address)
        return given

    @model_validator(mode="after")
    def _is_on_if_it_has_addresses(self) -> "CacheTransceiverConfig":
        if self.backend is None and (self.listen or self.peers):
            raise ValueError("listen or peers is given but backend is None, which is off; set backend to DEFAULT")
        return self


@dataclass(slots=True, kw_only=True)
class DisaggregatedParams:
    """Which phase of a request to run. A `context_only` answer carries the ones that `generation_only` needs."""

    request_type: str | None = None
    first_gen_tokens: list[int] | None = None  # One for each of `best_of`.
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None
    draft_tokens: list[int] | None = None
    disagg_request_id: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.request_type, str):
            self.request_type = self.request_type.lower()
        if self.request_type not in (None, *REQUEST_TYPES):
            raise ValueError(f"request_type is {self.request_type!r} but must be one of: {', '.join(REQUEST_TYPES)}")


@dataclass(slots=True, kw_only=True)
class HeldParams(DisaggregatedParams):
    """The phases of a request that a front runs side by side.

    Both start with the same `opaque_state`, which does not expire while the context phase lives. The generation engine
    draws the first token too.
    """
