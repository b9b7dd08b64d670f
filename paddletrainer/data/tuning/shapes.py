"""The shapes of a row of text, each read into a conversation."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from paddletrainer.data.chat import Message
from paddletrainer.data.records import Record

CONTEXT_COLUMNS = ("system", "context", "tools")
COLUMNS = ("src", "tgt", "messages", "conversations", "instruction", "input", "output", "history", *CONTEXT_COLUMNS)
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


@dataclass(frozen=True)
class Conversation:
    """Messages, and the row's other variables for the chat template.

    Plain pairs of a prompt and an answer can also be joined without a template; messages with roles cannot.
    """

    messages: list[Message]
    variables: dict[str, Any]
    needs_template: bool

    @classmethod
    def of(cls, record: Record, messages: list[Message], needs_template: bool) -> "Conversation":
        """The messages, after the row's `system` text if they have none of their own."""
        system = record.text("system", default="")
        if system and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": system}, *messages]
        context = record.fields.get("context")
        variables = dict(context) if isinstance(context, dict) else {}
        if has(record, "tools"):
            variables["tools"] = record.items("tools")
        return cls(messages, variables, needs_template)

    @property
    def turn_starts(self) -> list[int]:
        """Where each exchange begins: at the first message that is not the system's, and at a user's after a reply."""
        roles = [message["role"] for message in self.messages]
        first = next((index for index, role in enumerate(roles) if role != "system"), 0)
        return [first, *(i for i in range(first + 1, len(roles)) if roles[i - 1 : i + 1] == ["assistant", "user"])]

    def without_turns(self, count: int) -> "Conversation":
        """Without its oldest exchanges, but with the system's message."""
        starts = self.turn_starts
        return replace(self, messages=self.messages[: starts[0]] + self.messages[starts[count] :])


def read_conversation(record: Record) -> Conversation:
    """The row's conversation, in whichever shape it is written."""
    begun = [fields for fields in _SHAPES if any(has(record, name) for name in fields)]
    whole = [fields for fields in begun if all(name in record.fields for name in fields)]
    shapes = whole or begun[:1] or [fields for fields in _SHAPES if fields[0] in record.fields][:1]
    if not shapes:
        raise record.error(
            f"the row's fields are {reprlib.repr(list(record.fields))}, but it needs src and tgt; or messages; "
            "or conversations; or instruction and output; or input_ids and labels."
        )
    first, *others = (_SHAPES[fields](record) for fields in shapes)
    if any(other.messages != first.messages for other in others):
        names = " and ".join(repr(fields[0]) for fields in shapes)
        raise record.error(f"the row has {names}, which say different things. Keep one.")
    return first


def read_messages(record: Record, name: str) -> list[Message]:
    """A list of `role` and `content`, or of ShareGPT's `from` and `value`."""
    return [_message(record, item, name) for item in record.items(name)]


def alternating(prompts: list[str], answers: list[str]) -> list[Message]:
    return [
        {"role": role, "content": content}
        for pair in zip(prompts, answers, strict=True)
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def has(record: Record, name: str) -> bool:
    """Whether the field is there. A table has an empty cell for a field that is not."""
    return record.fields.get(name, "") != ""


def _message(record: Record, item: Any, name: str) -> Message:
    fields = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    role, content = fields.pop("role", fields.get("from")), fields.pop("content", fields.get("value"))
    if role is None or (content is None and not fields.get("tool_calls")):
        raise record.error(f"each item of {name!r} needs a role and a content, but one is {reprlib.repr(item)}.")
    if str(role).lower() not in _ROLES:
        raise record.error(f"{name!r} has the role {role!r}. The roles are system, user, assistant and tool.")
    parts = content if isinstance(content, list) else [content if content is not None else ""]
    texts = [record.as_text(part.get("text", part) if isinstance(part, dict) else part, "content") for part in parts]
    others = {key: value for key, value in fields.items() if key not in ("from", "value")}
    return {"role": _ROLES[role.lower()], "content": "".join(texts), **others}


def _source_and_target(record: Record) -> Conversation:
    prompts, answers = record.texts("src"), record.texts("tgt")
    if len(prompts) != len(answers):
        raise record.error(f"'src' has {len(prompts)} turns and 'tgt' has {len(answers)}. Give each prompt an answer.")
    return Conversation.of(record, alternating(prompts, answers), needs_template=False)


def _alpaca(record: Record) -> Conversation:
    history = record.items("history") if has(record, "history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise record.error(f"'history' must hold pairs of a prompt and an answer, but is {reprlib.repr(history)}.")
    prompt = "\n".join(filter(None, (record.text("instruction"), record.text("input", default=""))))
    prompts, answers = ([record.as_text(pair[side], "history") for pair in history] for side in (0, 1))
    messages = alternating([*prompts, prompt], [*answers, record.text("output")])
    return Conversation.of(record, messages, needs_template=False)


_SHAPES: dict[tuple[str, ...], Callable[[Record], Conversation]] = {
    ("src", "tgt"): _source_and_target,
    ("messages",): lambda record: Conversation.of(record, read_messages(record, "messages"), True),
    ("conversations",): lambda record: Conversation.of(record, read_messages(record, "conversations"), True),
    ("instruction", "output"): _alpaca,
}
