"""What the name in `template` does to the rows."""

import pytest

from paddletrainer.arguments import planning
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.recipes.train import build_recipe
from tests.formers_runs import formers_workspace, write_config
from tests.toy_text import TEMPLATE, chat, toy_tokenizer, write_rows

# As in Qwen3's: the prompt closes the reasoning if it is turned off, and otherwise the reply begins with it.
THINKING = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.role == 'assistant' and '</think>' not in m.content %}<think></think>{% endif %}{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
REASONED = chat("Q", "<think>so</think>A")


def prepared(folder, row, **keys):
    write_rows(folder / "sft.jsonl", [row])
    with planning(1):
        recipe = build_recipe([write_config(folder, max_seq_len=512, **keys)])
    recipe.prepare()
    return recipe


def first_example(folder, row, **keys):
    return prepared(folder, row, **keys).splits["train"].counts.example.strip()


def test_nothink_turns_reasoning_off_and_the_cache_tells_the_two_apart(tmp_path, capsys):
    folder, row = formers_workspace(tmp_path, template=THINKING), {"messages": chat("Q", "A")}
    assert first_example(folder, row, template="qwen3") == "<|user|>Q<|end|><|assistant|>⟦<think></think>A<|end|>⟧"
    assert (
        first_example(folder, row, template="qwen3_nothink") == "<|user|>Q<|end|><|assistant|><think></think>⟦A<|end|>⟧"
    )
    assert "left out" not in capsys.readouterr().err


def test_the_saved_template_gives_the_prompt_that_nothink_has_trained(tmp_path, capsys):
    recipe = prepared(formers_workspace(tmp_path, template=THINKING), {"messages": REASONED}, template="qwen3_nothink")
    recipe.start.read_tokenizer().save_pretrained(tmp_path / "saved")
    template = Tokenizer.from_pretrained(tmp_path / "saved").chat
    assert template.render(chat("Q"), {}, True) == "<|user|>Q<|end|><|assistant|><think></think>"
    assert template.render(chat("Q"), {"enable_thinking": True}, True) == "<|user|>Q<|end|><|assistant|>"
    assert capsys.readouterr().err.count("own chat template is used") == 1


@pytest.mark.parametrize("template", [THINKING, TEMPLATE], ids=["with a switch", "without"])
def test_nothink_leaves_out_the_reasoning_of_a_row_and_says_so(tmp_path, capsys, template):
    folder = formers_workspace(tmp_path, template=template)
    assert "⟦A<|end|>⟧" in first_example(folder, {"messages": REASONED}, template="ernie_nothink")
    assert "reasoning is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        ({}, {"template": "ernie"}),
        ({}, {"template": "ernie_nothink", "template_backend": "jinja"}),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"template": "ernie_nothink"}),
    ],
)
def test_otherwise_reasoning_is_trained(tmp_path, fields, keys):
    folder = formers_workspace(tmp_path, template=THINKING)
    assert "⟦<think>so</think>A<|end|>⟧" in first_example(folder, {"messages": REASONED} | fields, **keys)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([], r"<s>user:\nQ\nassistant:\n⟦A</s>⟧"),
        (["<|im_start|>", "<|im_end|>"], r"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>⟧"),
        (
            ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
            r"<s><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
            r"<|start_header_id|>assistant<|end_header_id|>\n\n⟦A<|eot_id|>⟧",
        ),
    ],
    ids=["plain", "chatml", "llama3"],
)
def test_a_base_model_gets_a_template_that_is_announced_and_saved(tmp_path, capsys, tokens, expected):
    folder, tokenizer = formers_workspace(tmp_path), toy_tokenizer()
    tokenizer.backend.add_special_tokens(tokens)
    tokenizer.save_pretrained(folder / "model")
    recipe = prepared(folder, {"src": ["Q"], "tgt": ["A"]}, template="qwen3")
    assert recipe.splits["train"].counts.example.strip() == expected
    assert "the tokenizer has no chat template" in capsys.readouterr().err

    recipe.tokenizer.save_pretrained(folder / "saved")
    prompt = Tokenizer.from_pretrained(folder / "saved").apply_chat_template(chat("Q"), True, tokenize=False)
    assert prompt == expected.partition("⟦")[0].replace(r"\n", "\n")

    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    row = {"messages": [*chat("Q"), call], "tools": [{"name": "f", "parameters": {}}]}
    assert '⟦<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>' in first_example(
        folder, row, template="qwen3"
    )
