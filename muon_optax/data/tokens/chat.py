"""Chats as token ids: a tokenizer's Jinja template, rendered in a sandbox.

Two things are hard. A special token that the template writes must become its id, while the same
letters in a message stay text. So each special token has an unguessable stand-in, which only the
template's own are turned into, and which only a private copy of the tokenizer knows. And most
templates do not say which part of their output is the assistant's: see ``_answers``.
"""

import bisect
import datetime
import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np

from muon_optax._common.errors import DataError

Message = dict[str, Any]
Span = tuple[int, int]
Render = Callable[..., str]

# For tokenizers that were never meant for chats. It needs no token but the end of a document.
PLAIN_TEMPLATE = (
    "{{ bos_token or eos_token }}"
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)

# Digits pass unchanged through a template's filters and a tokenizer's normalizer.
_NONCE = f"{secrets.randbelow(10**30):030}"
_STAND_IN = re.compile(rf"\({_NONCE}(\d+)\)")
_ESCAPED = re.compile(rf"\[{_NONCE}(\d+)\]")
_CLOSING = re.compile(rf"\s*{_STAND_IN.pattern}")
_OPEN, _CLOSE, _BLANK = f"({_NONCE}+)", f"({_NONCE}-)", f"\ufdd0{_NONCE}\ufdd0"
# Some templates print today's date. A run must see the same tokens whenever it resumes.
_TRAINING_DAY = datetime.datetime(2025, 1, 1)


class ChatTemplate:
    """A tokenizer's way of writing a chat. It gives the ids of `transformers`'s
    ``apply_chat_template``, except that special tokens spelled out in a message stay text.

    Example:
        ``load_tokenizer("bytes").chat.prompt([{"role": "user", "content": "Hi"}])``
    """

    def __init__(self, templates: Mapping[str, str], inner: Any, named: Mapping[str, str]) -> None:
        """``inner`` is a `tokenizers.Tokenizer` to keep and change; ``named`` has bos_token etc."""
        import tokenizers

        try:
            self._templates = {name: _sandbox().from_string(t) for name, t in templates.items()}
        except jinja2.TemplateSyntaxError as error:
            raise DataError(
                f"The chat template is invalid, at line {error.lineno}: {error}"
            ) from None
        self._named, self._inner = dict(named), inner
        added = {token.content: token for token in inner.get_added_tokens_decoder().values()}
        special = {name: token for name, token in added.items() if token.special}
        # A token that the config names is special, whatever tokenizer.json says.
        for name in named.values():
            if name not in special and inner.token_to_id(name) is not None:
                special[name] = added.get(name) or tokenizers.AddedToken(name, normalized=False)
                inner.add_special_tokens([name])
        self._ids = {name: inner.token_to_id(name) for name in special}
        self._names = {id_: name for name, id_ in self._ids.items()}
        self._spelled = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        stand_ins = [
            tokenizers.AddedToken(
                self._stand_in(name), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
            )
            for name, t in special.items()
        ]
        inner.add_tokens(stand_ins)
        inner.encode_special_tokens, inner.post_processor = True, None
        self._true_ids = np.arange(max(inner.get_vocab().values()) + 1, dtype=np.int32)
        for name, id_ in self._ids.items():
            self._true_ids[inner.token_to_id(self._stand_in(name))] = id_
        # Unigram has the special tokens as ordinary pieces too.
        if isinstance(inner.model, tokenizers.models.Unigram):
            model = json.loads(inner.to_str())["model"]
            pieces = [(p + _BLANK * (p in special), score) for p, score in model["vocab"]]
            inner.model = tokenizers.models.Unigram(pieces, model["unk_id"], model["byte_fallback"])

    @functools.cached_property
    def end_id(self) -> int:
        """The token with which the assistant ends its turn."""
        # Not the last turn, after which some templates also end the document.
        chat = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
        ids, answers = self.encode(chat)
        closing = (id_ for id_ in ids[answers].tolist()[::-1] if id_ in self._names)
        return next(closing, self._ids[self._named["eos_token"]])

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> np.ndarray:
        """The int32 ids of a chat, and of the heading that asks the assistant to answer."""
        render = self._renderer(tools, datetime.datetime.now())
        text, _ = _marked(render(self._checked(messages), True))
        return self._tokenized(text, [])[0]

    def encode(
        self, messages: Sequence[Message], tools: Any = None, first: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The int32 ids of a chat, and which of them the assistant says.

        Args:
            messages: Dicts with a ``role``, a ``content`` and whatever else the template reads.
            tools: The descriptions of tools, for templates that take them.
            first: The assistant's turns before this message are taken as part of the prompt.
        """
        messages, render = self._checked(messages), self._renderer(tools, _TRAINING_DAY)
        text, spans = _marked(render(messages))
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if not spans or (first and len(spans) != len(turns)):
            spans = _answers(lambda *args: _marked(render(*args))[0], messages, turns, text)
        return self._tokenized(text, spans[sum(turn < first for turn in turns) :])

    def _stand_in(self, name: str) -> str:
        return f"({_NONCE}{self._ids[name]})"

    def _checked(self, messages: Any) -> list[Message]:
        if not isinstance(messages, list | tuple) or not messages:
            raise DataError(f"a chat must be a list of messages, not {messages!r:.60}.")
        return [self._escaped(_message(message, n)) for n, message in enumerate(messages, 1)]

    def _escaped(self, value: Any) -> Any:
        """Plain data with no special token spelled in it."""
        if isinstance(value, str):
            return self._spelled.sub(lambda match: f"[{_NONCE}{self._ids[match[0]]}]", value)
        if isinstance(value, Mapping):
            return {self._escaped(k): self._escaped(v) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item) for item in value]
        return value if isinstance(value, int | float | None) else self._escaped(str(value))

    def _renderer(self, tools: Any, day: datetime.datetime) -> Render:
        template = self._templates.get("tool_use" if tools else "") or self._templates["default"]
        context = {"tools": self._escaped(tools) or None, "documents": None} | self._named

        def render(messages: list[Message], ask: bool = False) -> str:
            try:
                text = template.render(
                    context, messages=messages, add_generation_prompt=ask, strftime_now=day.strftime
                )
            except Exception as error:  # A template is a program, and may raise anything.
                raise DataError(f"the chat template failed on this chat: {error}.") from error
            text = self._spelled.sub(lambda match: self._stand_in(match[0]), text)
            return _ESCAPED.sub(lambda match: self._names[int(match[1])], text)

        return render

    def _tokenized(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        (encoding,) = self._inner.encode_batch([text], add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        inside = np.zeros(len(starts), bool)
        for start, end in spans:
            inside[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
        return self._true_ids[encoding.ids], inside


def _message(message: Any, number: int) -> Message:
    """A message without the nulls that Arrow fills in, and with its parts as one text."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise DataError(f"message {number} needs a 'role' and a 'content': {message!r:.60}.")
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        parts = [part.get("text") for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else content
    if not isinstance(content, str):
        raise DataError(f"the 'content' of message {number} must be text, not {content!r:.60}.")
    return message | {"content": content}


def _marked(text: str) -> tuple[str, list[Span]]:
    """The text without its marks, and the spans of its ``{% generation %}`` blocks."""
    first, *blocks = text.split(_OPEN)
    pieces, spans, length = [first], [], len(first)
    for block in blocks:
        inside, _, after = block.partition(_CLOSE)
        spans.append((length, length + len(inside)))
        pieces += [inside, after]
        length += len(inside) + len(after)
    return "".join(pieces), spans


def _answers(render: Render, messages: list[Message], turns: list[int], text: str) -> list[Span]:
    """Where the assistant's turns lie in ``text``: from the end of the heading that would prompt
    each, through the token that closes it.

    Each exchange is rendered alone and looked for in the text, which takes linear time. That is
    safe if the answer holds a special token, since no message can imitate one. Templates that
    write a turn differently once it is history, or that close it with plain text, are asked
    about the whole chat for each turn.
    """
    spans: list[Span] = []
    for turn in turns:
        question = next((i for i in range(turn)[::-1] if messages[i]["role"] == "user"), 0)
        exchange = messages[question:turn]
        try:
            unasked, asked = render(exchange), render(exchange, True)
            answered = render([*exchange, messages[turn]]).rstrip()
        except DataError:  # The template wants more than an exchange, such as a system message.
            break
        heading = _common(unasked, asked)
        start = text.find(answered[heading:], spans[-1][1] if spans else 0)
        if start < 0 or not answered.startswith(asked) or _NONCE not in answered[len(asked) :]:
            break
        spans.append((start + len(asked) - heading, start + len(answered) - heading))
    else:
        return spans
    return [_answer(render, messages, turn, text) for turn in turns]


def _answer(render: Render, messages: list[Message], turn: int, text: str) -> Span:
    def blanked() -> str:
        """The chat with this turn struck out: it differs from ``text`` only where the turn is."""
        blank = {"role": "assistant", "content": _BLANK}
        return render([*messages[:turn], blank, *messages[turn + 1 :]])

    asked = render(messages[:turn], True) if turn else None
    start = len(asked) if asked and text.startswith(asked) else _common(text, blanked())
    if text.startswith(answered := render(messages[: turn + 1])):
        return start, len(answered.rstrip() if _NONCE in answered[start:] else answered)
    end = len(text) - _common(text[start:][::-1], blanked()[::-1])
    closing = _CLOSING.match(text, end)
    return start, closing.end() if closing else end


def _common(one: str, other: str) -> int:
    """The length of the beginning that two texts share."""
    return bisect.bisect(range(len(one)), False, key=lambda n: not other.startswith(one[: n + 1]))


class _Generation(jinja2.ext.Extension):
    """``{% generation %}``, with which a template says what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own type)

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("mark"), [], [], body).set_lineno(line)

    def mark(self, caller: Callable[[], str]) -> str:
        return _OPEN + caller() + _CLOSE


@functools.cache
def _sandbox() -> jinja2.Environment:
    """The dialect that `transformers` gives templates. They come with models, and are not ours."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        allowed = {k: layout[k] for k in layout.keys() & {"indent", "separators", "sort_keys"}}
        return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = to_json  # Jinja's own escapes HTML.
    sandbox.globals["raise_exception"] = refuse
    return sandbox
