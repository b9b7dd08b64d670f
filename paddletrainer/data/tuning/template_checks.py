"""Compares a row with what its chat template reads: the row's variables, its messages' keys and its reasoning."""

from dataclasses import replace
from typing import Any

from paddletrainer.data.chat import ChatTemplate, reasoning
from paddletrainer.data.chat.dialect import PROBE_REQUEST, Dialect
from paddletrainer.data.conversations import Conversation, RowReader
from paddletrainer.errors import UserError

_MOST_PROBES = 16
_STANDARD_KEYS = frozenset(("role", "content", "name", "weight", "tool_calls", "tool_call_id", reasoning.FIELDS[0]))
_REASONING_TURNED_ON = (
    "the replies have reasoning, which the chat template turns off by default. They are trained with "
    "enable_thinking set to true, so set that at inference too."
)
_REASONING_REMOVED = (
    "a reply's reasoning is left out, because the name of template ends in _nothink. To train it, remove that ending."
)
_EMPTY_REASONING = (
    "a reply has no reasoning, but the chat template's prompt opens a <think> block. "
    "The reply is trained to close the block at once."
)


def warn_of_unread_keys(template: ChatTemplate, conversation: Conversation, row: RowReader) -> None:
    """Report the variables and the keys of messages that the template never mentions."""
    source = template.source
    unread = [name for name in conversation.variables if name not in source]
    row.warn(*(f"{name!r} is not used, since the chat template does not read it." for name in unread))
    for message in conversation.messages:
        for key in sorted(message.keys() - _STANDARD_KEYS):
            # A template that reads the row's tools need not read those of a message.
            spellings = (".tools", "['tools']") if key == "tools" else (key,)
            if message[key] and not any(spelling in source for spelling in spellings):
                row.note_unused_key(key, message[key])


class ReasoningSwitch:
    """Turns reasoning on for the replies that have it, and reports those that do not agree with their prompt."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._probe_prompts: dict[str, str] = {}

    def apply(self, conversation: Conversation, row: RowReader) -> Conversation:
        has_reasoning = [reasoning.has_reasoning(conversation.messages[index]) for index in conversation.trained]
        prompt = self._probe_prompt(conversation.variables)
        if any(has_reasoning) and not conversation.variables.keys() & reasoning.SWITCHES:
            variables = conversation.variables | dict.fromkeys(reasoning.SWITCHES, True)
            if (switched_on := self._probe_prompt(variables)) != prompt:
                conversation, prompt = replace(conversation, variables=variables), switched_on
                row.warn(_REASONING_TURNED_ON)
        tags = reasoning.tags_ending(prompt)
        if any(has_reasoning) and reasoning.CLOSE in tags:
            raise UserError(reasoning.TURNED_OFF)
        if tags.strip() == reasoning.OPEN and not all(has_reasoning):
            row.warn(_EMPTY_REASONING)
        return conversation

    def turn_off(self, conversation: Conversation, row: RowReader) -> Conversation:
        """Remove all reasoning, and set the switches that the template reads. A row's own switch has the last word."""
        if any(conversation.variables.get(switch) for switch in reasoning.SWITCHES):
            return conversation
        messages = list(conversation.messages)
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                if reasoning.has_reasoning(message):
                    row.warn(_REASONING_REMOVED)
                messages[index] = reasoning.without_reasoning(message)
        switches = {switch: False for switch in reasoning.SWITCHES if switch in self._dialect.template.source}
        return replace(conversation, messages=messages, variables=switches | conversation.variables)

    def _probe_prompt(self, variables: dict[str, Any]) -> str:
        """Return the prompt for a probe request, which shows whether these variables leave reasoning on."""
        variables = variables | self._dialect.probe_variables
        if (key := repr(variables)) not in self._probe_prompts:
            if len(self._probe_prompts) >= _MOST_PROBES:
                self._probe_prompts.clear()
            self._probe_prompts[key] = self._dialect.template.render([PROBE_REQUEST], variables, True)
        return self._probe_prompts[key]
