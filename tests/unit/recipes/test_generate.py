import json
import shutil

import numpy as np
import pytest

from paddletrainer.data.tokenizer.training import train_characters
from paddletrainer.errors import UserError
from paddletrainer.models import AutoConfig, LoRAConfig, lora
from paddletrainer.models.lora import adapter_files
from paddletrainer.models.weights import shapes
from paddletrainer.recipes.generate import main
from paddletrainer.recipes.generate.prompts import Prompter, file_rows
from paddletrainer.recipes.stop_tokens import stop_ids
from tests.unit.models import tiny

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|unknown|>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TOKENIZER = train_characters(["\n", *map(chr, range(32, 157))])


@pytest.fixture
def model(tmp_path):
    shutil.copytree(tiny.REFERENCE / "llama", tmp_path / "model", copy_function=shutil.copyfile)
    (tmp_path / "model").chmod(0o755)
    TOKENIZER.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.fixture
def generate(capsys):
    def rows(*words):
        main([*map(str, words), "--json", "--max_new_tokens", "6"])
        return [json.loads(line) for line in capsys.readouterr().out.split("\n")[:-1]]

    return rows


def greedy(model, ids):
    """Without a cache or a batch."""
    new = []
    while len(new) < 6 and new[-1:] not in ([2], [TOKENIZER.eos_token_id]):
        new.append(int(tiny.logits(model, np.array([ids + new]))[0, -1].argmax()))
    return new


def test_batches_give_each_prompts_greedy_answer_in_order(model, generate):
    prompts = ["a", "a longer one", "two\nlines"]
    rows = generate(model, "--prompt", *prompts[:2], "--prompt", prompts[2], "--batch_size", 2)
    assert [row["prompt"] for row in rows] == prompts
    assert [row["generated_ids"] for row in rows] == [greedy(tiny.load(), TOKENIZER.encode(text)) for text in prompts]


def test_an_answer_is_printed_as_text_and_ends_at_eos(model, capsys, tmp_path):
    ids = greedy(tiny.load(), TOKENIZER.encode("abc"))
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [ids[3]]}))
    main([model, "--prompt", "abc"])
    assert capsys.readouterr().out == TOKENIZER.decode(ids[: ids.index(ids[3])], skip_special_tokens=True) + "\n"


def test_sampling_follows_the_seed_and_differs_between_batches(model, generate):
    def sample(*flags):
        return [row["generated_ids"] for row in generate(model, "--prompt", "a", "a", "--batch_size", 1, *flags)]

    first = sample("--temperature", 2)
    assert first[0] != first[1]
    assert first == sample("--temperature", 2) != sample("--temperature", 2, "--seed", 1)
    assert sample("--top_k", 1) == sample("--temperature", 0) == sample("--top_p", 0.9, "--do_sample", "no") == sample()


def test_an_adapter_is_given_beside_its_base_or_alone(model, generate, tmp_path):
    config, random = AutoConfig.from_pretrained(model), np.random.default_rng(0)
    tensors = {
        f"{path}.lora_{side}": random.standard_normal(shape, np.float32) / 4
        for path, (inputs, outputs) in shapes.projection_shapes(config).items()
        for side, shape in zip("AB", [(inputs, 2), (2, outputs)], strict=True)
    }
    adapter_files.write_adapter(tmp_path / "lora", config, LoRAConfig(r=2), tensors)
    adapted = tiny.load()
    lora.load(adapted, tmp_path / "lora")
    expected = greedy(adapted, TOKENIZER.encode("abc"))
    assert expected != greedy(tiny.load(), TOKENIZER.encode("abc"))
    for source in ([model, "--lora_path", tmp_path / "lora"], [tmp_path / "lora"]):
        assert generate(*source, "--prompt", "abc")[0]["generated_ids"] == expected


def test_ids_need_no_tokenizer(generate, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [5, 6], "id": 7}')
    expected = {"input_ids": [5, 6], "id": 7, "generated": None, "generated_ids": greedy(tiny.load(), [5, 6])}
    assert generate(tiny.REFERENCE / "llama", "--input_file", tmp_path / "a.jsonl") == [expected]


@pytest.mark.parametrize(
    ("name", "content", "chat", "plain"),
    [
        ("a.txt", "\ufeffq\r\n\r\n", "u:q$a:", "q"),
        ("a.csv", "Prompt;id\nq;1", "u:q$a:", "q"),
        ("a.json", '{"src": "q", "tgt": "unused", "system": "s"}', "s:s$u:q$a:", "s\nq"),
        ("a.json", '{"src": ["q", "r"], "tgt": ["x"]}', "u:q$a:x$u:r$a:", "qx<|endoftext|>r"),
        ("a.json", '{"instruction": "q", "input": "r"}', "u:q\nr$a:", "q\nr"),
        ("a.json", '{"messages": [{"role": "user", "content": "q"}]}', "u:q$a:", None),
        ("a.json", '{"prompt": "r", "messages": [{"role": "user", "content": "q"}]}', "u:q$a:", None),
        (
            "a.json",
            '{"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "x"}]}',
            "u:q$a:",
            None,
        ),
    ],
)
def test_rows_are_formatted_as_in_fine_tuning(tmp_path, monkeypatch, name, content, chat, plain):
    (tmp_path / name).write_bytes(content.encode())
    (row,) = file_rows(str(tmp_path / name), "utf-8")
    prompter = Prompter(AutoConfig.from_pretrained(tiny.REFERENCE / "llama"), TOKENIZER)
    if plain:
        assert TOKENIZER.decode(prompter.read(row).ids) == plain
    else:
        with pytest.raises(UserError, match="line 1: messages need a chat template"):
            prompter.read(row)
    monkeypatch.setattr(TOKENIZER, "chat_template", TEMPLATE)
    assert TOKENIZER.decode(prompter.read(row).ids) == chat.replace("$", "<|unknown|>\n")
    assert stop_ids(prompter.config, prompter.tokenizer) == [2, 126, 127]


@pytest.mark.parametrize(
    ("family", "row", "flags", "message"),
    [
        ("llama", None, [], "one of --prompt"),
        ("llama", None, ["--prompt", "a"], "--prompt 1: text needs a tokenizer"),
        ("llama", None, ["--top_p", "2"], "top_p is"),
        ("llama", "", [], "holds no prompts"),
        ("llama", '{"input_ids": [128]}', [], "has 0 to 127"),
        ("llama", '{"input_ids": []}', [], "line 1: the prompt is empty"),
        ("gpt2", json.dumps({"input_ids": [1] * 129}), [], "128 positions"),
        ("llama", '{"input_ids": [1]}', ["--dtype", "bfloat16", "--device", "cpu"], "needs an accelerator"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named(tmp_path, family, row, flags, message):
    if row is not None:
        (tmp_path / "a.jsonl").write_text(row)
        flags = [*flags, "--input_file", str(tmp_path / "a.jsonl")]
    with pytest.raises(UserError, match=message):
        main([str(tiny.REFERENCE / family), *flags])
