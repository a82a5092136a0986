"""Serves the pages in page/. Each is one document, which needs no further request and can't mix two releases."""

import base64
import hashlib
import re
from functools import cache

import jinja2
from fastapi import Response
from fastapi.responses import HTMLResponse


class Page:
    def __init__(self, template: str) -> None:
        self._text = _assemble(template)
        self._headers = {
            "Content-Security-Policy": _policy_for(self._text),
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-cache",
        }

    def response(self) -> Response:
        return HTMLResponse(self._text, headers=self._headers)


@cache
def _assemble(template: str) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("headway.api.admin", "page"))
    return templates.get_template(template).render()


def _policy_for(page: str) -> str:
    """The page may run its own script and style, call its own origin, and do nothing else."""

    def hash_of(tag: str) -> str:
        (source,) = re.findall(rf"<{tag}[^>]*>(.*?)</{tag}>", page, re.DOTALL)
        return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

    return (
        f"default-src 'none'; script-src {hash_of('script')}; style-src {hash_of('style')}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
