"""Runs chat templates through transformers, within the sandbox's limits."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jinja2
from jinja2.runtime import Context

from headway.engine.processing.template_sandbox import LimitedEnvironment, TemplateLimitError

MAX_TEMPLATE_CHARACTERS = 2**20  # compiling takes time too


def limited(template: str) -> str:
    """A stand-in to give transformers as `chat_template`, which runs `template` within the limits.

    transformers prepares the variables and continues a final message, but it has no way to be given an environment.
    """
    name, render = _compile(template)
    stand_in = f"{{{{ {name}() }}}}{{# transformers looks for the word 'content' #}}"
    _compile_in_transformers(stand_in).globals[name] = render
    return stand_in


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> tuple[str, Callable[[Context], str]]:
    if len(template) > MAX_TEMPLATE_CHARACTERS:
        raise TemplateLimitError(f"has more than {MAX_TEMPLATE_CHARACTERS} characters", has_long_input=False)
    render = _environment().renderer(template)
    name = "template_" + hashlib.sha256(template.encode(errors="surrogatepass")).hexdigest()

    @jinja2.pass_context
    def render_in(context: Context) -> str:
        own = context.globals_keys
        return render({key: value for key, value in context.get_all().items() if key not in own or not callable(value)})

    return name, render_in


@functools.cache
def _environment() -> LimitedEnvironment:
    return LimitedEnvironment(_compile_in_transformers("").environment)


def _compile_in_transformers(template: str) -> Any:
    """transformers keeps the result, and finds it again by its text."""
    from transformers.utils.chat_template_utils import _compile_jinja_template  # imported late: it takes seconds

    return _compile_jinja_template(template)
