"""GET /: a page to try the model."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.responses import HTMLResponse, Response

_HTML = files(__package__).joinpath("page.html").read_text(encoding="utf-8")


def _only(tag: str) -> str:
    (text,) = re.findall(f"<{tag}>(.*)</{tag}>", _HTML, re.DOTALL)
    return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


# The browser then runs and loads nothing else, whatever gets into the page.
_POLICY = (
    f"default-src 'none'; {_only('script')}; {_only('style')}; connect-src 'self'; img-src data:; "
    "form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
)


async def page() -> Response:
    return HTMLResponse(_HTML, headers={"Content-Security-Policy": _POLICY})
