import pytest

from paddletrainer.errors import UserError
from tests.toy_text import TEMPLATE, chat, toy_tokenizer

# The ways in which real templates differ, each with the replies that it must give for "A1" and "A2".
STYLES = {
    "plain": (TEMPLATE, ["A1<|end|>", "A2<|end|>"]),
    "no generation prompt": (TEMPLATE.partition("{% if add")[0], ["A1<|end|>", "A2<|end|>"]),
    "trims": (TEMPLATE.replace("m.content", "m.content | trim"), ["A1<|end|>", "A2<|end|>"]),
    "generation tags": (
        TEMPLATE.replace("{{ m.content }}", "{%- generation %}{{ m.content }}{% endgeneration -%}"),
        ["A1<|end|>", "A2<|end|>"],
    ),
    "closes the whole text": (
        TEMPLATE.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
        ["A1<|end|>", "A2<|end|>"],
    ),
    "no header, and the system's text moves to the last question": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q] "
        "{{ messages[0].content if loop.revindex <= 2 and messages[0].role == 'system' }} {{ m.content }} [/Q]"
        "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
        [" A1</s>", " A2</s>"],
    ),
    "rewrites the last reply": (
        TEMPLATE.replace("{{ m.content }}", "{{ '<think></think>' if loop.last and m.role != 'user' }}{{ m.content }}"),
        ["A1<|end|>", "<think></think>A2<|end|>"],
    ),
    "prompts with the start of a thought, which earlier replies lack": (
        TEMPLATE.replace(
            "{{ m.content }}", "{{ '<think></think>' if loop.last and m.role != 'user' }}{{ m.content }}"
        ).replace("<|assistant|>{% endif", "<|assistant|><think>{% endif"),
        ["A1<|end|>", "</think>A2<|end|>"],
    ),
    "no special tokens": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}",
        [" A1\n", " A2\n"],
    ),
}


def replies(template, messages):
    text, places = toy_tokenizer(template).chat.render_replies(messages, {})
    return [text[place.start : place.stop] for place in places]


@pytest.mark.parametrize("style", STYLES)
def test_the_replies_and_their_end_markers_are_found(style):
    template, expected = STYLES[style]
    assert replies(template, chat("A1 A2", "A1", "<|assistant|>assistant: A2", "A2", system="A2")) == expected


def test_text_stays_text():
    answer = "{{ 7 * 7 }} {% raw %} <|end|> and more "
    assert replies(TEMPLATE, chat("{{ bos_token }}", answer)) == [answer + "<|end|>"]


def test_tool_calls_are_part_of_the_reply_and_their_results_are_not():
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
    call = {"role": "assistant", "content": "", "tool_calls": ["é"]}
    messages = [*chat("Q"), call, {"role": "tool", "content": "4"}, {"role": "assistant", "content": "A"}]
    assert replies(template, messages) == ['["é"]<|end|>', "A<|end|>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("\n{% for %}", "not valid jinja2 at its line 2"),
        ("{{ messages[0].content }}", "cannot be told apart"),
        (TEMPLATE.replace("m.content", "m.content | length"), "cannot be told apart"),
        (None, "set chat_template"),
    ],
)
def test_a_template_that_cannot_serve_says_why(template, message):
    with pytest.raises(UserError, match=message):
        replies(template, chat("Q", "A"))
