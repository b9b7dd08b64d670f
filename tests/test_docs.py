"""The examples of the README and the manual, run as a reader would: each page's blocks in order."""

import json
import re
import shlex
from pathlib import Path

import pytest

from paddletrainer import cli
from tests.toy_text import TEMPLATE
from tests.tuning_runs import workspace

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.slow
def test_the_job_of_the_start_page_runs(tmp_path, monkeypatch):
    """A tiny model stands in the place of the hub's. The launcher has tests of its own, so its command runs alone."""
    pytest.importorskip("matplotlib")
    page = (ROOT / "docs" / "index.md").read_text(encoding="utf-8")
    chat, job = re.findall(r"^```json\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = Path(json.loads(job)["model_name_or_path"])
    model.parent.mkdir()
    (workspace(Path("tiny"), template=TEMPLATE) / "model").rename(model)
    Path("job.json").write_text(job)
    Path("chats").mkdir()
    Path("chats/train.json").write_text(chat * 8)
    Path("chats/dev.json").write_text(chat)
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    for command in re.findall(r"^paddletrainer (?:launch .* -m paddletrainer )?(.*)", script, re.MULTILINE):
        assert cli.main(shlex.split(command)) == 0, command
    assert Path("report.html").exists() and Path("model/model.safetensors").exists()


@pytest.mark.slow
def test_the_manual_builds_with_no_broken_link(tmp_path):
    from mkdocs.commands.build import build
    from mkdocs.config import load_config

    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path), strict=True))
    assert (tmp_path / "index.html").exists()
