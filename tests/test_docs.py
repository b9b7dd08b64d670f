"""The examples of the README and the manual, run as a reader would: each page's blocks in order."""

import difflib
import html
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import paddletrainer
from paddletrainer import cli, models
from tests.toy_text import TEMPLATE, toy_tokenizer
from tests.tuning_runs import workspace

ROOT = Path(__file__).parent.parent
FILES = {file.name: file for file in sorted(ROOT.glob("README*.md"))}
FILES |= {file.relative_to(ROOT / "docs").as_posix(): file for file in sorted(ROOT.glob("docs/**/*.md"))}
PAGES = {page: file.read_text(encoding="utf-8") for page, file in FILES.items()}
CHINESE = {"README.md": "README.zh.md"} | {page.removeprefix("zh/"): page for page in PAGES if page.startswith("zh/")}
LINK = r"\]\(([^)#]*)(#[^)]*)?\)"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def commands(page, name):
    """The words after the command's name, wherever the page shows it in full."""
    lines = re.findall(rf"^python -m paddletrainer ({name} [^|\n]*)$", PAGES[page].replace("\\\n", ""), re.MULTILINE)
    assert lines, f"{page} shows no command {name}."
    return [shlex.split(line, comments=True) for line in lines]


WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python")]


def test_the_examples_are_found():
    """If their fences changed, the test below would run none of them."""
    expected = {"README.md", "README.zh.md", "arguments.md", "callbacks.md", "models.md", "own-model.md"}
    assert expected <= set(WITH_EXAMPLES)
    for page, text in PAGES.items():
        assert len(blocks(page, "python")) == len(re.findall(r"(?i)(?:```|~~~) *python", text)), page


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["index.md", "zh/index.md"])
def test_the_job_of_the_start_page_runs(page, tmp_path, monkeypatch, caplog):
    """A tiny model stands in the place of the hub's. The launcher has tests of its own, so its command runs alone."""
    pytest.importorskip("matplotlib")
    chat, job = blocks(page, "json")
    script = "".join(blocks(page, "sh"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = Path(json.loads(job)["model_name_or_path"])
    model.parent.mkdir()
    (workspace(Path("tiny")) / "model").rename(model)
    tokenizer = toy_tokenizer(TEMPLATE)
    tokenizer.add_tokens(sorted({character for character in chat + script if not character.isascii()}))
    tokenizer.save_pretrained(model)
    Path("job.json").write_text(job)
    Path("chats").mkdir()
    Path("chats/train.json").write_text(chat * 8, encoding="utf-8")
    Path("chats/dev.json").write_text(chat, encoding="utf-8")
    shown = re.findall(r"^paddletrainer (?:launch .* -m paddletrainer )?(.*)", script, re.MULTILINE)
    assert {"check", "finetune", "report", "export", "generate"} <= {command.split()[0] for command in shown}
    for command in shown:
        assert cli.main(shlex.split(command)) == 0, command
    assert Path("report.html").exists() and Path("model/model.safetensors").exists()
    assert json.loads(chat)["messages"][-1]["content"] in caplog.text


@pytest.mark.slow
def test_the_pipeline_script_runs_on_two_processes(tmp_path):
    (tmp_path / "train.py").write_text(*blocks("parallel.md", "py"))
    command = [sys.executable, "-m", "paddletrainer", "launch", "--nproc", "2", "train.py"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    assert "train_loss" in (tmp_path / "out/metrics.jsonl").read_text()


@pytest.mark.slow
def test_check_prints_what_its_page_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("llm").symlink_to(ROOT / "llm")
    Path("input.txt").write_text("To be, or not to be.\n" * 20_000)
    assert cli.main(commands("pretraining.md", "preprocess")[0]) == 0
    assert cli.main(*commands("check.md", "check pretrain")) == 0
    shown = re.search(r"^model .*?^No problems found.$", PAGES["check.md"], re.DOTALL | re.MULTILINE)[0]
    printed = capsys.readouterr().out
    assert [line for line in shown.splitlines() if line.removesuffix("...").strip() not in printed] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in cli.COMMANDS if name not in ("launch", "check")])
def test_the_commands_that_are_shown_have_real_flags_and_configs(name, capsys):
    shown = rf"^(?:python -m )?(?:paddletrainer (?:launch .* )?{name}|.*llm.run_{name}) (.*)"
    words = " ".join(re.findall(shown, "".join(PAGES.values()).replace("\\\n", ""), re.MULTILINE))
    assert words, f"The manual shows no command {name}."
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main([name, "--help"])
    known = re.findall(r"--[a-z]\w+", capsys.readouterr().out)
    assert [flag for flag in re.findall(r"--[a-z]\w+", words) if flag not in known] == []
    assert [path for path in re.findall(r"llm/\S+", words) if not (ROOT / path).exists()] == []


def test_the_api_reference_lists_every_public_name():
    listed = {path.rpartition(".")[2] for path in re.findall(r"^::: (\S+)", PAGES["api.md"], re.MULTILINE)}
    assert {*paddletrainer.__all__, *models.__all__, *models.lora.__all__} - listed == {"lora"}


def test_the_architecture_names_every_folder_and_only_real_files():
    package = ROOT / "paddletrainer"
    named = set(re.findall(r"`([a-z_/]+(?:/|\.py))`", PAGES["architecture.md"])) - {"paddletrainer/", "llm/"}
    assert {f"{path.parent.name}/" for path in package.glob("*/__init__.py")} - named == set()
    assert [name for name in named if not any(package.rglob(name.rstrip("/")))] == []


@pytest.mark.parametrize("page", ["README.md", "README.zh.md"])
def test_the_links_of_the_readme_lead_to_files(page):
    """MkDocs checks the links of the other pages."""
    links = [link for link, _ in re.findall(LINK, PAGES[page]) if "://" not in link]
    assert links and [link for link in links if not (ROOT / link).exists()] == []


def passages(page):
    """The page's blocks of code, headings, table rows, list items and paragraphs, without its choice of language."""
    text = re.sub(r"(?m)^.*English.* \| .*简体中文.*$", "", PAGES[page])
    return re.findall(r"(?m)^```(?s:.*?)^```|^[#|].*|^.+(?:\n(?!- |```|[#|]).+)*", text)


def target(page, link, anchor):
    """Where a link leads. Only an English page's links are turned to Chinese, so a Chinese page must have them so."""
    file = (FILES[page].parent / link).resolve() if link else FILES[page].resolve()
    name = next((name for name in FILES if FILES[name].resolve() == file), link)
    name = CHINESE.get(name, name) if page in CHINESE else name
    return name if name in CHINESE.values() else name + anchor


def facts(page, passage):
    """What a translation leaves as it is. In code, it may change the comments and what is said in a chat."""
    if passage.startswith("```"):
        return re.sub(r'\s+# .*|(?<="content": )"[^"]*"|(?<=--prompt )"[^"]*"', "", passage)
    passage = " ".join(passage.split())
    kind = re.match(r"#+|- |\||", passage)[0] + "|" * passage.count(" |")
    links = [target(page, *link) for link in re.findall(LINK, passage)]
    # Chinese writes a month as a number.
    names_and_figures = re.findall(r"`[^`]+`|\d+(?:[.,]\d+|e-\d+)*", re.sub(rf"{LINK}|\d+ 月", "", passage))
    return " ".join([kind, *sorted(names_and_figures), *sorted(links)]).strip()


@pytest.mark.parametrize("pages", CHINESE.items(), ids=list(CHINESE))
def test_the_chinese_pages_are_in_step_with_the_english(pages):
    """It compares structure, code, names, figures and links. A change of words alone is not seen."""
    texts = [passages(page) for page in pages]
    outlines = [[facts(page, passage) for passage in text] for page, text in zip(pages, texts, strict=True)]
    differences = []
    for change, *ends in difflib.SequenceMatcher(None, *outlines, autojunk=False).get_opcodes():
        if change != "equal":
            for page, text, outline, span in zip(pages, texts, outlines, (ends[:2], ends[2:]), strict=True):
                differences += [f"{page} has: {text[at]}\n  Compared as: {outline[at]}" for at in range(*span)]
    if differences:
        pytest.fail("\n".join([f"Change {' and '.join(pages)} together.", *differences]), pytrace=False)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Build the manual as `make docs` does, so that a broken link or an unknown name in the API reference fails."""
    from mkdocs.commands.build import build
    from mkdocs.config import load_config

    folder = tmp_path_factory.mktemp("site")
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(folder), strict=True))
    return folder


@pytest.mark.slow
def test_the_api_reference_shows_the_docstrings(site):
    page = html.unescape(re.sub(r"<[^>]+>", "", (site / "api/index.html").read_text(encoding="utf-8")))
    for public in (paddletrainer.Trainer, paddletrainer.TrainingArguments, models.lora.attach):
        assert public.__doc__.splitlines()[0].replace("`", "") in page


@pytest.mark.slow
@pytest.mark.parametrize("term", ["ZeRO", "FSDP", "Gradient checkpointing"])
def test_the_search_finds_a_section_for_the_usual_terms(term, site):
    sections = json.loads((site / "search/search_index.json").read_text(encoding="utf-8"))["docs"]
    assert any(term in section["title"] for section in sections)


@pytest.mark.slow
@pytest.mark.parametrize("term", ["飞桨", "重计算", "梯度累积", "断点续训", "流水线并行"])
def test_the_search_has_chinese_terms_as_words(term, site):
    sections = json.loads((site / "search/search_index.json").read_text(encoding="utf-8"))["docs"]
    assert any(term in section["text"].split() for section in sections)
