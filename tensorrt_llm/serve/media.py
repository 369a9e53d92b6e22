"""The images that a chat's `image_url` parts name. Only what the operator has allowed is fetched or read."""

import base64
import io
import time
from pathlib import Path
from urllib.parse import unquote
from urllib.request import url2pathname

import httpx2
from PIL import Image

from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.images import as_rgb
from tensorrt_llm.serve.settings import ServerSettings

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Some of Pillow's others start other programs.
_MOST_BYTES = 2**25
_FETCH_SECONDS = 10
_SEND_IT = "send the image as a data: URL"


def load_image(url: str, settings: ServerSettings) -> Image.Image:
    """For a worker thread. The size is checked before any pixel is decoded."""
    try:
        image = Image.open(io.BytesIO(_bytes_at(url, settings)), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise InvalidRequestError(
            f"an image has far more than the {settings.max_image_pixels:,} pixels allowed; scale it down"
        ) from error
    except OSError as error:
        raise InvalidRequestError(f"an image is damaged, or is not one of {', '.join(_FORMATS)}") from error
    if image.width * image.height > settings.max_image_pixels:
        raise InvalidRequestError(
            f"an image has {image.width:,} x {image.height:,} pixels but the limit is {settings.max_image_pixels:,}; "
            "scale it down, or raise the server's --max_image_pixels"
        )
    return as_rgb(image, settings.max_image_pixels)


def _bytes_at(url: str, settings: ServerSettings) -> bytes:
    if url[:5].lower() == "data:":
        head, _, data = url.partition(",")
        try:
            if not head.lower().endswith(";base64"):
                raise ValueError("it must begin as data:image/png;base64, does")
            return base64.b64decode(unquote(data))
        except ValueError as error:
            raise InvalidRequestError(f"an image's data: URL is malformed: {error}") from error
    try:
        parsed = httpx2.URL(url)  # The parser that would connect, so that no other can read another host in it.
    except (httpx2.InvalidURL, ValueError) as error:
        raise InvalidRequestError(f"an image's URL is malformed ({error}); {_SEND_IT}") from error
    if parsed.scheme == "file":
        return _read(url2pathname(parsed.raw_path.decode()), settings.allowed_local_media_path)
    if parsed.scheme not in ("http", "https"):
        raise InvalidRequestError(f"an image's URL must begin with data:, https:, http: or file:; {_SEND_IT}")
    if parsed.netloc.decode() not in map(str.lower, settings.allowed_media_domains):
        raise InvalidRequestError(
            f"this server fetches no images from {parsed.netloc.decode()[:100]!r}; {_SEND_IT}, "
            "or add that host to the server's --allowed_media_domains"
        )
    return _fetch(parsed)


def _read(name: str, folder: Path | None) -> bytes:
    """A file outside the folder gets the same answer whether it exists or not."""
    path = Path(name).resolve() if "\0" not in name else None
    if folder is None or path is None or not path.is_relative_to(folder.resolve()):
        raise InvalidRequestError(f"an image's file lies outside the server's --allowed_local_media_path; {_SEND_IT}")
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise InvalidRequestError(f"{name[:200]!r} is no file of at most {_MOST_BYTES:,} bytes")
    return path.read_bytes()


def _fetch(url: httpx2.URL) -> bytes:
    """It follows no redirect, which could lead to any host."""
    data, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
    try:
        with httpx2.stream("GET", url, timeout=_FETCH_SECONDS, headers={"Accept-Encoding": "identity"}) as response:
            if response.status_code != httpx2.codes.OK:
                raise ValueError(f"it answers with status {response.status_code}")
            for chunk in response.iter_raw():
                data += chunk
                if len(data) > _MOST_BYTES or time.monotonic() > deadline:
                    raise ValueError(f"it sends over {_MOST_BYTES:,} bytes, or takes over {_FETCH_SECONDS} s")
    except (httpx2.HTTPError, ValueError) as error:
        raise InvalidRequestError(f"an image cannot be fetched from {url.host}: {error}; {_SEND_IT}") from error
    return bytes(data)
