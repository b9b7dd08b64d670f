"""Runs a comparison twice: against a peer's stored answers, and against the peer itself where it is installed.

    @recording("paddlenlp", keep=["answer.json"])
    def answers(python, folder):                   # asks the peer, and leaves files in `folder`
        run_peer(python, "-m", "some.job", folder)

    def test_ours_is_theirs(answers):              # gets a folder of those files, which it may change
        ...

With `--record-peers`, the files that the peer has just made replace those in `recorded/answers`.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors import safe_open

ROOT = Path(__file__).parents[2]
RECORDED = Path(__file__).with_name("recorded")
PACKAGES = {
    "paddleformers": ["paddleformers", "paddlepaddle"],
    "paddlenlp": ["paddlenlp", "paddlepaddle"],
    "transformers": ["peft", "torch", "transformers"],
}
PRINT_VERSIONS = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"


def recording(peer, keep):
    """Makes a fixture of a function that asks `peer`. Tests see only the files that match a pattern of `keep`."""

    def make_fixture(ask):
        name = ask.__name__

        @pytest.fixture(scope="module", name=name, params=[pytest.param("live", marks=pytest.mark.slow), "recorded"])
        def answers(request, tmp_path_factory):
            folder = tmp_path_factory.mktemp(name)
            if request.param == "recorded":
                return shutil.copytree(RECORDED / name, folder, dirs_exist_ok=True)
            python, workspace = request.getfixturevalue(f"{peer}_python"), tmp_path_factory.mktemp(peer)
            ask(python, workspace)
            _copy_portably(workspace, keep, folder)
            if request.config.getoption("--record-peers"):
                _store(folder, RECORDED / name, python, PACKAGES[peer])
            return folder

        return answers

    return make_fixture


def run_peer(python, *arguments, cwd=ROOT):
    """Runs a peer's interpreter, which can import the tests and the product, and returns its output."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([python, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def layout_of(folder, patterns=("*",)):
    """All that a reader finds in a model's files, except the values of the tensors."""
    return {path.name: _layout_of_file(path) for path in _files(folder, patterns)}


def _layout_of_file(path):
    if path.suffix == ".json":
        return json.loads(_without_local_paths(path))
    with safe_open(path, "np") as file:
        tensors = {name: file.get_slice(name) for name in list(file.keys())}
        return file.metadata(), {name: (each.get_dtype(), each.get_shape()) for name, each in tensors.items()}


def _files(folder, patterns):
    for pattern in patterns:
        found = sorted(filter(Path.is_file, folder.glob(pattern)))
        assert found, f"No file in {folder} matches {pattern}."
        yield from found


def _without_local_paths(path, *folders):
    text = path.read_text(encoding="utf-8")
    for folder in (*folders, ROOT.resolve(), ROOT):
        text = text.replace(f"{folder}/", "")
    return text


def _copy_portably(source, patterns, target):
    for path in _files(source, patterns):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(_without_local_paths(path, source).encode() if path.suffix == ".json" else path.read_bytes())


def _store(folder, target, python, packages):
    versions = dict(zip(packages, run_peer(python, "-c", PRINT_VERSIONS, *packages).split(), strict=True))
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(folder, target)
    (target / "versions.json").write_text(json.dumps(versions, indent=2) + "\n")
