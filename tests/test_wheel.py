import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import paddletrainer

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_is_pure_typed_and_licensed(wheel):
    info = f"paddletrainer-{paddletrainer.__version__}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        assert "License-Expression: Apache-2.0" in archive.read(f"{info}/METADATA").decode()
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {"paddletrainer/py.typed", f"{info}/licenses/LICENSE"} < names
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("paddletrainer/**/*.py")} < names
    assert {name.split("/")[0] for name in names} == {"paddletrainer", info}


def test_the_installed_command_fine_tunes_from_an_empty_folder(wheel, tmp_path):
    site, work, reference = tmp_path / "site", tmp_path / "work", ROOT / "tests/reference/llama"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    (work / "data").mkdir(parents=True)
    (work / "data/train.json").write_bytes((reference / "rows.jsonl").read_bytes())
    expected = json.loads((reference / "training.json").read_text())
    config = expected["arguments"] | {"model_name_or_path": str(reference), "dataset_name_or_path": "data"}
    config |= {"output_dir": "out", "do_train": True, "dataloader_shuffle": False, "logging_steps": 1}
    (work / "config.json").write_text(json.dumps(config))

    # Coverage would take the installed copy for more source.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("COV")}
    installed = {"cwd": work, "env": environment | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import paddletrainer; print(paddletrainer.__file__)", **installed)
    assert paddletrainer.__version__ in run(site / "bin/paddletrainer", "--version", **installed)
    run(site / "bin/paddletrainer", "finetune", "config.json", **installed)
    history = json.loads((work / "out/trainer_state.json").read_text())["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    assert losses == pytest.approx([step["loss"] for step in expected["steps"]], rel=1e-4)
