"""`import paddletrainer.takeover` moves another library's trainers onto ours, and a warning says when it is missing."""

import json
import pickle
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from textwrap import dedent
from types import ModuleType

import pytest

from paddletrainer import UserError, trainer
from paddletrainer.compat import imports
from tests.compat.recording import run_peer
from tests.toys import Line, build

LIBRARY = {
    "__init__": "from . import trainer, trl",
    "trainer/__init__": "from .trainer import Trainer\nfrom .training_args import TrainingArguments",
    "trainer/trainer": "class Trainer:\n    def __init__(self, *args, **kwargs): ...\n    def train(self): ...",
    "trainer/training_args": """
        from dataclasses import dataclass

        @dataclass
        class TrainingArguments:
            output_dir: str
            max_steps: int = -1
            def __post_init__(self): ...
        """,
    "trl": """
        from dataclasses import dataclass, field
        from .trainer import Trainer, TrainingArguments

        @dataclass
        class SFTConfig(TrainingArguments):
            learning_rate: float = 0.5
            steps: list = field(default_factory=lambda: [2], metadata={"help": "Its own field."})
            def __post_init__(self):
                super().__post_init__()
                self.max_steps = self.steps[0]

        class SFTTrainer(Trainer):
            def log(self, logs, **kwargs):
                super().log(logs | {"own": 1}, **kwargs)
        """,
}
SCRIPT = """
import dataclasses, logging, sys
logging.getLogger("paddletrainer").addHandler(logging.StreamHandler(sys.stdout))
{before}
from paddlenlp.trainer import Trainer
from paddlenlp.trl import SFTConfig, SFTTrainer

@dataclasses.dataclass
class Arguments(SFTConfig):
    logging_steps: int = 1
{after}
from tests.toys import Line, line_rows

trainer = SFTTrainer(Line(), args=Arguments("out"), train_dataset=line_rows(2))
trainer.train()
if Trainer.__module__ == "paddletrainer.trainer":
    first = trainer.state.log_history[0]
    print("trained", trainer.state.global_step, first["learning_rate"], first["own"])
"""
LINE = "import paddletrainer.takeover"


def run_script(folder, before="", after=""):
    for name, text in LIBRARY.items():
        (path := folder / "paddlenlp" / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))
    (folder / "script.py").write_text(SCRIPT.format(before=before, after=after))
    return run_peer(sys.executable, "script.py", cwd=folder)


@pytest.mark.slow
@pytest.mark.parametrize("place", [pytest.param("before", marks=pytest.mark.sweep), "after"])
def test_the_line_works_before_or_after_the_librarys_imports(tmp_path, place):
    output = run_script(tmp_path, **{place: LINE})
    assert "trained 2 0.5 1" in output and "own Trainer" not in output


@pytest.mark.slow
@pytest.mark.parametrize("place", ["before", pytest.param("after", marks=pytest.mark.sweep)])
def test_a_script_without_the_line_is_told_of_it(tmp_path, place):
    output = run_script(tmp_path, **{place: "import paddletrainer"})
    assert "This SFTTrainer runs on PaddleNLP's own Trainer" in output and LINE in output


def test_the_import_hook_is_installed_once_and_leaves_stand_ins_alone(monkeypatch):
    finders, construct = list(sys.meta_path), trainer.Trainer.__init__
    imports.install()
    assert sys.meta_path == finders
    monkeypatch.setattr(imports, "_waiting", {})
    for module in (None, ModuleType("paddlenlp.trainer.trainer"), trainer):
        monkeypatch.setattr(sys, "meta_path", [])
        monkeypatch.setitem(sys.modules, "paddlenlp.trainer.trainer", module)
        imports.install()
    monkeypatch.undo()
    assert trainer.Trainer.__init__ is construct


def test_the_spec_of_an_awaited_module_can_be_pickled(monkeypatch):
    monkeypatch.setattr(imports, "_waiting", {"this": []})
    assert pickle.loads(pickle.dumps(find_spec("this"))).loader.get_filename().endswith("this.py")


def test_our_trainer_names_the_line_when_it_gets_the_librarys_arguments(tmp_path):
    with pytest.raises(UserError, match=LINE):
        build(tmp_path, Line(), args=dataclass(type("SFTConfig", (), {}))())


@pytest.mark.peer
@pytest.mark.slow
@pytest.mark.parametrize("library", ["paddlenlp", "paddleformers"])
def test_the_real_trainers_give_their_own_losses_on_ours(request, tmp_path, library):
    run_peer(request.getfixturevalue(f"{library}_python"), "-m", "tests.compat.trainers_job", library, tmp_path)
    for run, losses in json.loads((tmp_path / "losses.json").read_text()).items():
        assert len(losses["ours"]) == 4 and losses["ours"] == pytest.approx(losses["theirs"], abs=1e-5), run
