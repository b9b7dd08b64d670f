"""Conversations through the commands: what is printed, what `check` finds, and where the saved model stops."""

import json
from pathlib import Path

import pytest

from paddletrainer import cli
from paddletrainer.models import AutoModelForCausalLM, AutoTokenizer
from paddletrainer.recipes.check import rows
from tests.toy_text import TEMPLATE, chat, write_rows
from tests.tuning_runs import command, run, workspace

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_the_saved_model_stops_at_the_token_that_ended_its_replies(tmp_path, lora):
    write_rows(workspace(tmp_path, template=TEMPLATE) / "rows/train.json", [{"src": "Hi", "tgt": "Yo"}])
    output = run("finetune", tmp_path, max_steps=1 if lora else 40, learning_rate=1e-2, lora=lora)
    tokenizer = AutoTokenizer.from_pretrained(output)
    assert json.loads((output / "generation_config.json").read_text())["eos_token_id"][
        -1
    ] == tokenizer.backend.token_to_id("<|end|>")
    if not lora:
        prompt = tokenizer.apply_chat_template(chat("Hi"), add_generation_prompt=True)
        ids = AutoModelForCausalLM.from_pretrained(output).generate([prompt], max_new_tokens=9).ids.tolist()[0]
        assert tokenizer.decode(ids) == "Yo<|end|>"


def test_every_run_tells_what_became_of_the_rows_also_from_the_cache(tmp_path, capsys):
    forgets = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    row = {"id": 1, "messages": chat("Q", "<think>R</think>A", "Q", "A", "Q")}
    write_rows(workspace(tmp_path, template=forgets) / "rows/train/a.json", [row])
    (tmp_path / "rows/train.json").unlink()
    (tmp_path / "rows/train/b.json").write_text("")
    for output in ("first", "second"):
        run("finetune", tmp_path, output)
        printed = capsys.readouterr().err
        assert "1 split by the chat template, which makes 2 samples" in printed
        assert 'Fields that are not used: "id"' in printed
        assert "warning: train data: In 1 of 1 rows, the messages after the last trained reply" in printed
        assert "b.json holds no rows" in printed


def test_check_finds_the_faults_of_rows_that_it_does_not_tokenize(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(rows, "TOKENIZED_AT_MOST", 1)
    good, marked = {"src": "Q", "tgt": "A"}, {"src": "Q", "tgt": "A", "loss_mask": [0]}
    file = write_rows(workspace(tmp_path, template=TEMPLATE) / "rows/train.json", [good, marked])
    assert cli.main(["check", *command("finetune", tmp_path)]) == 0
    assert "'loss_mask' of a row looks like a mark" in capsys.readouterr().out
    write_rows(file, [good, {"messages": [*chat("Q"), CALL]}])
    assert cli.main(["check", *command("finetune", tmp_path)]) == 1
    assert "line 2: the chat template does not write tool calls" in capsys.readouterr().out


def test_the_shipped_template_trains_and_prompts_with_tools(tmp_path, capsys):
    row = {
        "messages": [*chat("Q"), CALL, {"role": "tool", "content": [1]}, *chat("", "A")[1:]],
        "tools": [{"name": "f"}],
    }
    file = write_rows(workspace(tmp_path) / "rows/train.json", [row])
    output = run("finetune", tmp_path, chat_template=Path(__file__).parents[3] / "llm/templates/chatml_tools.jinja")
    assert '⟦<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call><|im_end|>⟧' in capsys.readouterr().err
    assert cli.main(["generate", str(output), "--input_file", str(file), "--max_new_tokens", "1"]) == 0
