"""The server's own settings, beside those of its `LLM`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ServerSettings:
    """docs/server.md describes each, under the flag of the same name."""

    host: str = "localhost"
    port: int = 8000
    api_key: str | None = None
    served_model_name: str | None = None
    chat_template: str | None = None  # Its text.
    tool_parser: str = "auto"
    reasoning_parser: str = "auto"
    generation_config: str = "trtllm"
    allowed_origins: tuple[str, ...] = ()
    lora_modules: tuple[tuple[str, str], ...] = ()  # Each adapter's name and path.
    allowed_media_domains: tuple[str, ...] = ()
    allowed_local_media_path: Path | None = None
    max_images: int = 16
    max_image_pixels: int = 2**25
    max_body_bytes: int = 4 * 2**20
    max_total_body_bytes: int = 128 * 2**20
    max_n: int = 128
    max_reply_tokens: int = 2**20
    max_queue_size: int = 1024
    max_stored_bytes: int = 256 * 2**20
    client_timeout: int = 30
    drain_seconds: int = 60
