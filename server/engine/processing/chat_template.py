"""A chat, and the sandbox in which a model's chat template turns it into text.

Jinja's own sandbox keeps a template away from Python, but lets it loop for hours or fill the memory. This one also
limits its work and the size of what it builds.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from time import thread_time
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from headway.turns import give_way

MAX_TEMPLATE_CHARACTERS = 2**20  # compiling takes time too

# These three hold for a short chat. A long one multiplies them, since real templates take up to quadratic time.
MAX_STEPS = 500_000  # turns of loops, calls, filters and operators
MAX_CHARACTERS = 2**21  # in the prompt, or any value on the way
MAX_CPU_SECONDS = 2  # for steps that are slow, such as searches in a long string
CHARACTERS_PER_SCALE, MESSAGES_PER_SCALE = 100_000, 100
MAX_SCALE = 16
MAX_INTEGER_BITS = 4096

CHARACTERS_PER_STEP = 256  # building a value takes steps too, which bounds the memory of all values together
STEPS_PER_CLOCK_READING = 64
CONTAINERS = (list, tuple, dict, set, MappingView)
SAMPLE_TEXT = "73910"
FORMAT_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #_^.*\d]*)|\{[^{}:]*:?([^{}]*\{?)")


@dataclass(frozen=True)
class Chat:
    """A prompt of messages, each with a `role` and `content`. The chat template gets every field as it is.

    Content is text, or a list of parts such as `{"type": "text", "text": ...}` and `{"type": "image", "image": ...}`.
    """

    messages: Sequence[Mapping[str, Any]]
    _: KW_ONLY
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # it takes the place of the generation prompt
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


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
    if "image" in template and _shows_only_parts(render):
        render = functools.partial(_with_text_as_parts, render)
    name = "template_" + hashlib.sha256(template.encode(errors="surrogatepass")).hexdigest()

    @jinja2.pass_context
    def render_in(context: Context) -> str:
        own = context.globals_keys
        return render({key: value for key, value in context.get_all().items() if key not in own or not callable(value)})

    return name, render_in


def _shows_only_parts(render: Callable[[dict[str, Any]], str]) -> bool:
    """Some vision models' templates, such as SmolVLM's first, lose content that is a string."""

    def shows(content: object) -> bool:
        try:
            messages = [{"role": "user", "content": content}]
            return SAMPLE_TEXT in render({"messages": messages, "bos_token": "", "eos_token": ""})
        except Exception:  # a template may fail in any way
            return False

    return not shows(SAMPLE_TEXT) and shows([{"type": "text", "text": SAMPLE_TEXT}])


def _with_text_as_parts(render: Callable[[dict[str, Any]], str], variables: dict[str, Any]) -> str:
    messages = [
        {**each, "content": [{"type": "text", "text": text}]} if isinstance(text := each.get("content"), str) else each
        for each in variables["messages"]
    ]
    return render(variables | {"messages": messages})


@functools.cache
def _environment() -> "LimitedEnvironment":
    return LimitedEnvironment(_compile_in_transformers("").environment)


def _compile_in_transformers(template: str) -> Any:
    """transformers keeps the result, and finds it again by its text."""
    from transformers.utils.chat_template_utils import _compile_jinja_template  # imported late: it takes seconds

    return _compile_jinja_template(template)


class TemplateLimitError(jinja2.TemplateError):
    def __init__(self, message: str, *, has_long_input: bool) -> None:
        super().__init__(message)
        self.has_long_input = has_long_input


class _Namespace(Namespace):
    """A namespace that hides its contents. As text, Jinja's own spells them all out, which no limit could interrupt."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Budget:
    """The steps, characters and time that are left to one rendering."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._sizes: dict[int, tuple[object, int]] = {}  # holds each container, so that its id isn't reused
        messages = len(variables["messages"])
        self._scale = 1 + messages // MESSAGES_PER_SCALE
        characters = self.size_of(variables)
        self._scale = min(1 + characters // CHARACTERS_PER_SCALE + messages // MESSAGES_PER_SCALE, MAX_SCALE)
        self._steps = self._next_reading = 0
        self._deadline = thread_time() + MAX_CPU_SECONDS * self._scale

    def step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps < self._next_reading:
            return
        self._next_reading = self._steps + STEPS_PER_CLOCK_READING
        self._give_way()
        if self._steps > MAX_STEPS * self._scale:
            raise self._exceeded(f"takes more than {MAX_STEPS * self._scale} steps")
        if thread_time() > self._deadline:
            raise self._exceeded(f"takes more than {MAX_CPU_SECONDS * self._scale} seconds")

    def allow(self, size: int) -> None:
        if size > MAX_CHARACTERS * self._scale:
            raise self._exceeded(f"builds more than {MAX_CHARACTERS * self._scale} characters")

    def allow_bits(self, bits: int) -> None:
        if bits > MAX_INTEGER_BITS:
            raise TemplateLimitError(f"builds a number of more than {MAX_INTEGER_BITS} bits", has_long_input=False)

    def built(self, value: Any) -> Any:
        if isinstance(value, int):
            self.allow_bits(value.bit_length())
        else:
            self.allow(self.size_of(value))
        return self.copied(value)

    def copied(self, value: Any) -> Any:
        width = 1 if isinstance(value, str | bytes) else 8 if isinstance(value, list | tuple | dict) else 0
        self.step(1 + (width and width * len(value) // CHARACTERS_PER_STEP))
        return value

    def added(self, left: Any, right: Any) -> Any:
        size = self.size_of(left) + self.size_of(right)
        self.allow(size)
        total = self.copied(left + right)
        if isinstance(total, list):  # templates grow lists item by item: don't measure them anew each time
            self._sizes.pop(id(left), None)
            self._sizes[id(total)] = total, size
        return total

    def size_of(self, value: Any) -> int:
        """About its length as text. A list that holds another twice is small in memory, but not when it is printed."""
        if isinstance(value, str | bytes):
            return len(value)
        if not isinstance(value, CONTAINERS):
            return len(value) if isinstance(value, range) else 1
        if id(value) not in self._sizes:
            self._give_way()
            items: Any = (*value, *value.values()) if isinstance(value, dict) else value
            self._sizes[id(value)] = value, sum(map(self.size_of, items)) + 2 * len(items)
        return self._sizes[id(value)][1]

    def _give_way(self) -> None:
        """Not in a short chat: those that probe a template are rendered under the lock of a `cached_property`."""
        if self._scale > 1:
            give_way()

    def _exceeded(self, what: str) -> TemplateLimitError:
        return TemplateLimitError(what, has_long_input=self._scale > 1)


_budget: ContextVar[_Budget] = ContextVar("budget")


def _widest(arguments: Iterable[Any]) -> int:
    return max((abs(each) if isinstance(each, int) else _budget.get().size_of(each) for each in arguments), default=0)


def _formatted_size(text: Any, *arguments: Any) -> int:
    specs = [percent or braces for percent, braces in FORMAT_FIELD.findall(str(text))]
    widths = [int(digits[:12]) for spec in specs for digits in re.findall(r"[1-9]\d*", spec)]
    if any("*" in spec or "{" in spec for spec in specs):  # an argument is the width
        widths.append(_widest(each for each in arguments if isinstance(each, int)))
    return len(specs) * (max(widths, default=0) + max(map(_budget.get().size_of, arguments), default=0))


def _joined_size(items: Sequence[Any], separator: Any = "", *_: Any) -> int:
    return _budget.get().size_of(items) + len(items) * len(str(separator))


# Filters and methods that can give far more than they get, each with an estimate from its subject and arguments.
ESTIMATES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"), lambda _, *a: _widest(a)),
    **dict.fromkeys(("tojson", "urlize"), lambda value, *a: _budget.get().size_of(value) * _widest(a)),
    **dict.fromkeys(("format", "format_map", "strftime_now"), _formatted_size),
    "indent": lambda text, *a: (len(str(text).splitlines()) + 1) * _widest(a),
    "expandtabs": lambda text, *a: str(text).count("\t") * _widest(a),
    "wordwrap": lambda text, *a: len(text) * _widest(each for each in a if isinstance(each, str)),
    "replace": lambda text, old, new, *_: str(text).count(str(old)) * len(str(new)),
    "translate": lambda text, table: len(text) * _widest(map(str, table.values() if type(table) is dict else table)),
    "round": lambda _, *a: _widest(a) ** 2,  # it computes a power of ten
    "sum": lambda items, *a: len(items) * _budget.get().size_of(items) if [] in a or () in a else 0,
    "join": _joined_size,
}


def _listed(value: Any) -> Any:
    return _budget.get().built(list(value)) if isinstance(value, Iterator) else value


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Outside a rendering it fails, which keeps Jinja from working out constant expressions as it compiles."""
    start = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its own state first
    estimate = ESTIMATES.get(name)

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        if estimate:
            args = tuple(map(_listed, args))
            budget.allow(estimate(*args[start:], *kwargs.values()))
        return budget.built(function(*args, **kwargs))

    return limited


def _concatenate(pieces: Iterable[str]) -> str:
    budget, kept, size = _budget.get(), [], 0
    for piece in pieces:
        kept.append(piece)
        budget.allow(size := size + len(piece))
    budget.step(size // CHARACTERS_PER_STEP)
    return "".join(kept)


def _step(value: Any) -> Any:
    _budget.get().step()
    return value


def _printed(value: Any) -> Any:
    return value if isinstance(value, str) else _budget.get().built(str(value))


class _Metered(NodeTransformer):
    """Puts filters around what the sandbox has no hook for. No template can spell their names."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "is a step")))
                node.test = node.test and _filtered(node.test, "is a step")
            case nodes.Concat():
                return _filtered(nodes.List(node.nodes), "as one text")
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _filtered(node, "was built")
            case nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node, "was copied")
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concatenate)

    def __init__(self, original: jinja2.Environment) -> None:
        """It has the syntax, filters and functions of `original`."""
        super().__init__(
            trim_blocks=original.trim_blocks,
            lstrip_blocks=original.lstrip_blocks,
            extensions=[type(extension) for extension in original.extensions.values()],
            finalize=_printed,
            optimized=False,
        )
        self.globals = {name: value for name, value in original.globals.items() if name != "lipsum"}  # any size at once
        self.globals["namespace"] = _Namespace
        self.filters = {name: _limited_filter(name, function) for name, function in original.filters.items()} | {
            "is a step": _step,
            "was built": lambda value: _budget.get().built(value),
            "was copied": lambda value: _budget.get().copied(value),
            "as one text": lambda values: _concatenate(map(_printed, values)),
        }

    def renderer(self, source: str) -> Callable[[dict[str, Any]], str]:
        """Compiles the template into a function of its variables, which may raise `TemplateLimitError`."""
        template = self.from_string(_Metered().visit(self.parse(source)).set_environment(self))

        def render(variables: dict[str, Any]) -> str:
            token = _budget.set(_Budget(variables))
            try:
                return template.render(variables)
            finally:
                _budget.reset(token)

        return render

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if (name := getattr(method, "__name__", "")) in ESTIMATES:
            args = tuple(map(_listed, args))
            subject = [method.__self__] if hasattr(method, "__self__") else []
            given = [*subject, *args, *(value for key, value in kwargs.items() if not key.endswith("_vars"))]
            budget.allow(ESTIMATES[name](*(reversed(given) if name == "join" else given)))
        return budget.built(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "+":
            return budget.added(left, right)
        if isinstance(left, int) and isinstance(right, int):
            budget.allow_bits((left.bit_length() - 1) * right if operator == "**" else 0)
        elif operator == "*":
            count, item = (left, right) if isinstance(left, int) else (right, left)
            budget.allow(count * budget.size_of(item) if isinstance(count, int) and hasattr(item, "__len__") else 0)
        elif operator == "%" and isinstance(left, str):
            budget.allow(_formatted_size(left, *(right if isinstance(right, tuple) else [right])))
        return budget.built(super().call_binop(context, operator, left, right))
