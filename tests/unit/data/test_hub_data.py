"""Data sets by their hub names. The downloads are real, from a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import HfApi, constants

from paddletrainer.data.records import hub
from paddletrainer.data.records.hub_layout import HubLayout
from paddletrainer.errors import UserError
from tests.tuning_runs import workspace
from tests.unit.data.ask_datasets import LAYOUTS, RECORDED
from tests.unit.data.chosen_rows import named, prepared, prompts

OLD, NEW = "a" * 40, "b" * 40
FILES = {
    OLD: {"main/train-0.jsonl": named("o", 1)},
    NEW: {
        "main/train-0.jsonl": named("a", 2),
        "main/train-1.jsonl": named("b", 1),
        "main/validation-0.jsonl": named("d", 1),
        "hard/train-0.jsonl": named("h", 1),
        "hard/test-0.jsonl": named("t", 1),
    },
}
CARD = {
    "configs": [
        {"config_name": "main", "data_dir": "main", "default": True},
        {"config_name": "hard", "data_dir": "hard"},
    ]
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        pattern = r"(?:/api)?/datasets/someone/rows(?:/(revision|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, urlsplit(self.path).path)
        kind, revision, file = match.groups() if match else ("", "", "")
        commit = {None: NEW, "v1": OLD}.get(revision, revision)
        if not self.server.is_up or commit not in FILES:
            return self.send_error(404 if self.server.is_up else 503)
        listing = {"id": "someone/rows", "sha": commit, "cardData": CARD}
        listing["siblings"] = [{"rfilename": name} for name in ("README.md", *FILES[commit])]
        body = "\n".join(map(json.dumps, FILES[commit][unquote(file)] if kind == "resolve" else [listing])).encode()
        self.send_response(200)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(workspace(tmp_path))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.is_up, server.requests = True, []
        api = HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        for name in ("dataset_info", "hf_hub_download"):
            monkeypatch.setattr(huggingface_hub, name, getattr(api, name))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_files_of_a_split_are_those_that_datasets_takes(name):
    files, configs = LAYOUTS[name]
    layout = HubLayout("someone/rows", NEW, ["README.md", ".gitattributes", *files.split()], configs)
    for subset, splits in json.loads(RECORDED.read_text())["layouts"][name].items():
        assert {split: layout.files_of(subset or None, split) for split in splits} == splits


@pytest.mark.parametrize(
    ("files", "configs", "subset", "message"),
    [
        ("rows.py", [], None, "built by a script, which is never run"),
        ("train.jsonl.zst", [], None, "compressed with Zstandard"),
        ("train.jsonl", [], "other", "no subset, folder or file 'other'. Name one of train.jsonl"),
        (
            "a.json",
            [{"config_name": "a"}, {"config_name": "b"}],
            None,
            "several subsets. Name one of a, b, as in x/y:a",
        ),
        ("a.json", [{"config_name": "a", "data_files": "b*"}], None, "none of its files exists"),
        (*LAYOUTS["own splits"], None, "no split 'train'. Its splits are train_sft, test_sft"),
    ],
)
def test_a_layout_that_cannot_be_read_says_what_there_is(files, configs, subset, message):
    with pytest.raises(UserError, match=message):
        HubLayout("x/y", NEW, files.split(), configs).files_of(subset, "train")


def test_files_of_no_split_are_named(caplog):
    HubLayout("x/y", NEW, ["train.csv", "extra.csv"], []).files_of(None, "train")
    assert "left out: extra.csv" in caplog.text


def test_a_name_gives_its_splits_and_later_needs_no_hub(server, tmp_path, caplog):
    splits = prepared(tmp_path, dataset_name_or_path="someone/rows", do_eval=True)
    assert (prompts(splits["train"]), prompts(splits["dev"])) == (["a0", "a1", "b0"], ["d0"])
    assert not [path for path in server.requests if "hard" in path]
    server.is_up = False
    hub._layout.cache_clear()
    assert prepared(tmp_path, dataset_name_or_path="someone/rows")["train"].digest == splits["train"].digest
    assert "The commit bbbbbbbb is used, as before" in caplog.text


def test_subsets_splits_files_and_revisions_mix_with_local_files(server, tmp_path):
    names = f"someone/rows:hard,someone/rows:hard:test,someone/rows@v1,hf://datasets/someone/rows@{NEW}#1"
    train = prepared(tmp_path, train_dataset_path=f"{names},someone/rows:main/train-1.jsonl,rows/dev.json")["train"]
    assert (prompts(train), len(train)) == (["h0", "t0", "o0", "a0", "b0"], 9)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/other", "dataset_name_or_path: someone/other does not exist in .*, and .* no such data set"),
        ("someone/rows@v9", "at the revision 'v9'"),
        ("someone/rows:hard", "no split 'dev'. .* Or set dev_share"),
        ("someone/rows:hard:test", "is all training data"),
        ("hf://datasets/someone/rows/hard/test-0.jsonl", "is all training data"),
    ],
)
def test_what_the_hub_lacks_is_named(server, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, dataset_name_or_path=name, do_eval=True)


@pytest.mark.parametrize("path", ["rows/trian", "rwos/train.jsonl", "./rwos/train", "rwos", "a/b/c", "/no/where"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(server, tmp_path, path):
    with pytest.raises(UserError, match=r"train_dataset_path: \S+ does not exist. Give a data file"):
        prepared(tmp_path, train_dataset_path=path)
    assert not server.requests
