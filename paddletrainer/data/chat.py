"""Chat templates: jinja2 programs from a model's folder, run in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from paddletrainer.errors import UserError

__all__ = ["ChatTemplate", "Message", "from_paddlenlp_parts"]

Message = dict[str, Any]

# transformers' own tag around the assistant's text. It renders as its content.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Unicode keeps these code points for a program's internal use, so no real text holds them.
_MARK_OPEN, _MARK_CLOSE = "\ufdd0", "\ufdd1"
_MARK = re.compile(rf"{_MARK_OPEN}(\d+){_MARK_CLOSE}")


class ChatTemplate:
    """Renders messages, and tells which parts of the text the assistant wrote.

    `variables` are the names that the template may use, such as `bos_token`. `special_tokens` are the tokenizer's.
    """

    def __init__(self, source: str, variables: Mapping[str, Any], special_tokens: Sequence[str]) -> None:
        self._variables, self._special_tokens = variables, special_tokens
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        sandbox.globals.update(raise_exception=_reject, strftime_now=lambda form: datetime.now().strftime(form))
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid jinja2 at its line {error.lineno}: {error}") from None

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], add_generation_prompt: bool = False
    ) -> str:
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render({"tools": None, **self._variables, **variables, **given})
        except Exception as error:  # A template is a foreign program, and can fail in any way.
            raise UserError(f"the chat template rejects these messages: {error}") from None

    def render_replies(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> tuple[str, list[range]]:
        """The text, and for each message of the assistant the characters of its reply and its end marker.

        The places come from marks put into a second rendering. So they hold for templates that rewrite earlier
        turns, and for messages that quote each other or the template's own tokens.
        """
        text = self.render(messages, variables)
        ends = self._content_ends(messages, text, variables)
        limits = _next_known(ends, len(text))
        replies, position = [], 0
        for message, end, limit in zip(messages, ends, limits, strict=True):
            if message["role"] == "assistant":
                start = self._reply_start(text, position, limit if end is None else end)
                position = start if end is None else end
                if (marker := text.find(self._end_marker, position, limit)) >= 0:
                    position = marker + len(self._end_marker)
                replies.append(range(start, position))
            elif end is not None:
                position = end
        return text, replies

    def _content_ends(self, messages: Sequence[Message], text: str, variables: Mapping[str, Any]) -> list[int | None]:
        pieces = _MARK.split(self.render([_marked(*item) for item in enumerate(messages)], variables))
        if "".join(pieces[::2]) != text:
            raise _replies_not_found()
        ends: list[int | None] = [None] * len(messages)
        position = 0
        for piece, index in zip(pieces[::2], pieces[1::2], strict=False):
            ends[int(index)] = position = position + len(piece)
        return ends

    def _reply_start(self, text: str, after: int, before: int) -> int:
        for opening in self._openings:
            if (found := text.find(opening, after, before)) >= 0:
                return found + len(opening)
        raise _replies_not_found()

    @cached_property
    def _openings(self) -> list[str]:
        """What leads from a user's text to a reply, and then the part of that which is the assistant's header.

        A template for reasoning opens the last reply, where the model thinks, otherwise than the earlier ones.
        """
        openings = [self._probe(roles)[1] for roles in (["user", "assistant"], ["user", "assistant", "user"])]
        closing, prompt = self._probe(["user"])[1], self._probe(["user"], add_generation_prompt=True)[1]
        # What the prompt leaves out is the model's to write, unless it is a header that no prompt has.
        if prompt != closing or not openings[0].removeprefix(closing).strip():
            openings = [_common_start(opening, prompt) for opening in openings]
        return openings + [opening.removeprefix(_common_start(opening, closing)) for opening in openings]

    @cached_property
    def _end_marker(self) -> str:
        """What closes a reply, up to the token at which generation stops."""
        closing = self._probe(["user", "assistant"])[2]
        stops = [closing.index(token) + len(token) for token in self._special_tokens if token in closing]
        return closing[: min(stops)] if stops else closing.rstrip() or closing

    def _probe(self, roles: list[str], add_generation_prompt: bool = False) -> list[str]:
        """What the template writes before, between and after messages of these roles."""
        messages = [{"role": role, "content": _MARK_OPEN} for role in roles]
        pieces = self.render(messages, {}, add_generation_prompt).split(_MARK_OPEN)
        if len(pieces) != len(roles) + 1:
            raise _replies_not_found()
        return pieces


def from_paddlenlp_parts(parts: Mapping[str, Any]) -> str:
    """PaddleNLP's older template of a `system` text, a `conversation` pair and a `query`, as one template."""

    def block(source: str) -> str:
        # The empty expressions keep jinja2 from trimming the white space beside our own tags.
        return "{{ '' }}" + source + "{{ '' }}"

    question, answer = parts["conversation"]
    return (
        "{% if messages[0].role == 'system' %}{% set system = messages[0].content %}{% endif %}"
        + block(parts.get("system") or "")
        + "{% for message in messages if message.role != 'system' %}"
        "{% set index, user, bot, query = loop.index0 // 2, message.content, message.content, message.content %}"
        "{% set is_first, is_last = loop.index0 < 2, index == (loop.length - 1) // 2 %}"
        f"{{% if message.role == 'assistant' %}}{block(answer)}"
        f"{{% elif loop.last %}}{block(parts.get('query') or question)}"
        f"{{% else %}}{block(question)}{{% endif %}}{{% endfor %}}"
    )


def _marked(index: int, message: Message) -> Message:
    """The message with a mark after its last visible character, where a template that trims text leaves it."""
    content = message["content"]
    # Templates move the system's text around, and treat empty text apart.
    if message["role"] == "system" or not (visible := content.rstrip()):
        return message
    return {**message, "content": f"{visible}{_MARK_OPEN}{index}{_MARK_CLOSE}{content[len(visible) :]}"}


def _next_known(ends: list[int | None], last: int) -> list[int]:
    """For each message, where the next one with a known end ends."""
    limits = []
    for end in reversed(ends):
        limits.append(last)
        last = last if end is None else end
    return limits[::-1]


def _common_start(one: str, other: str) -> str:
    return "".join(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def _reject(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _replies_not_found() -> UserError:
    return UserError(
        "the assistant's replies cannot be told apart in what the chat template renders. "
        "Give chat_template a template that writes each message's content once."
    )
