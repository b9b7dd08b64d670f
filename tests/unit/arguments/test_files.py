import pytest

from paddletrainer.arguments import PdArgumentParser, TrainingArguments
from paddletrainer.arguments.files import MAX_BYTES, read_config
from paddletrainer.errors import UserError

JSON = '{\n  "output_dir": "输出",\n  "seed": 7\n}\n'
YAML = "output_dir: 输出\nseed: 7\n"
ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
MERGES = f"a: &a {dict.fromkeys(range(300), 1)}\n" + "".join(f"b{n}: {{<<: *a}}\n" for n in range(300))


@pytest.mark.parametrize(("name", "text"), [("c.json", JSON), ("c.yaml", YAML), ("C.YML", YAML), ("c.json.txt", JSON)])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: f"\n\n{text}\n  \n".encode(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, name, text, save):
    (tmp_path / name).write_bytes(save(text))
    (args,) = PdArgumentParser(TrainingArguments).parse_command([str(tmp_path / name)])
    assert (args.output_dir, args.seed) == ("输出", 7)


BAD_FILES = {
    "missing comma": ("c.json", '{\n"a": 1\n"b": 2}', "line 3: invalid JSON at column 1. Expecting ','"),
    "last comma": ("c.json", '{"a": 1,\n}', "Remove the comma"),
    "comment": ("c.json", '{\n// why\n"a": 1}', "line 2.*no comments"),
    "single quotes": ("c.json", "{'a': 1}", "double quotes"),
    "python word": ("c.json", '{"a": True}', "Write true"),
    "windows path": ("c.json", r'{"a": "C:\models"}', "backslash"),
    "wide comma": ("c.json", '{"a": 1\N{FULLWIDTH COMMA}"b": 2}', "punctuation"),
    "fence": ("c.json", '```json\n{"a": 1}\n```', "backticks"),
    "no-break space": ("c.yaml", "a:\N{NO-BREAK SPACE}1\nb: 2", "no-break spaces"),
    "json repeat": ("c.json", '{"a": 1, "a": 2}', "a is set twice"),
    "list": ("c.json", "[1]", "must hold settings by name"),
    "empty": ("c.json", " \n", "is empty"),
    "utf-16": ("c.json", JSON.encode("utf-16"), "line 1.*UTF-8"),
    "unmarked utf-16": ("c.json", "{}".encode("utf-16-le"), "UTF-16"),
    "gb18030": ("c.json", JSON.encode("gb18030"), "line 2.*UTF-8"),
    "long number": ("c.json", '{"a": ' + "9" * 5000 + "}", "digits"),
    "json depth": ("c.json", '{"a": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32"),
    "json abyss": ("c.json", "[" * 500_000, "nested more than 32"),
    "size": ("c.json", " " * (MAX_BYTES + 1), "larger than 1 MiB"),
    "tab": ("c.yaml", "a: 1\n\tb: 2", "line 2: invalid YAML"),
    "yaml repeat": ("c.yaml", "a: 1\nb: 2\na: 3", "line 3: a is set twice"),
    "object": ("c.yaml", "a: !!python/name:os.getcwd", "line 1: invalid YAML"),
    "mistagged": ("c.yaml", "a: !!map maybe", "line 1: invalid YAML"),
    "control": ("c.yaml", "a: 1\nb: \0", "line 2: invalid YAML"),
    "yaml abyss": ("c.yaml", "[" * 500_000, "nested more than 32"),
    "loop": ("c.yaml", "a: &a [*a]", "nested more than 32"),
    "aliases": ("c.yaml", ALIASES, "more than 20,000 values"),
    "merges": ("c.yaml", MERGES, "more than 20,000 values"),
}


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=f"{name}.*{words}"):
        read_config(tmp_path / name)


def test_an_absent_file_or_a_folder(tmp_path):
    with pytest.raises(UserError, match=r"absent\.json: No such file"):
        read_config(tmp_path / "absent.json")
    with pytest.raises(UserError, match="directory"):
        read_config(tmp_path)


def test_harmless_repeats_aliases_and_merges(tmp_path):
    (tmp_path / "c.json").write_text('{"a": 1, "a": 1}')
    (tmp_path / "c.yaml").write_text("<<: {a: x, b: y}\na: &same z\nc: *same\nc: z\nd: 2024-13-45")
    assert read_config(tmp_path / "c.json") == {"a": 1}
    assert read_config(tmp_path / "c.yaml") == {"a": "z", "b": "y", "c": "z", "d": "2024-13-45"}


def test_a_broken_line_is_not_quoted(tmp_path):
    (tmp_path / "c.yaml").write_text('wandb_api_key: "s3cret\nseed: 1')
    with pytest.raises(UserError) as caught:
        read_config(tmp_path / "c.yaml")
    assert "s3cret" not in str(caught.value)
