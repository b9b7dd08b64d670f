"""What scripts import from `paddleformers.trainer` comes from `paddletrainer`, or is refused with a reason."""

import importlib
import inspect
import json

import pytest

import paddletrainer
from paddletrainer import Trainer, UserError
from tests.compat.recording import recording, run_peer
from tests.compat.stand_ins import Config
from tests.toys import Line, build, line_rows


@recording("paddleformers", keep=["names.json"])
def paddleformers_names(python, folder):
    run_peer(python, "-m", "tests.compat.names_job", folder / "names.json")


@pytest.fixture
def theirs(paddleformers_names):
    return json.loads((paddleformers_names / "names.json").read_text())


def missing_from(path, names):
    try:
        module = importlib.import_module(f"paddletrainer{path}")
    except ModuleNotFoundError as error:
        return [] if str(error).startswith("There is no paddletrainer.") else [path]
    return [f"{path}.{name}" for name in names if not hasattr(module, name)]


@pytest.mark.peer
def test_every_name_is_there_or_its_module_is_explained(theirs):
    assert len(theirs["names"][""]) > 50
    assert [name for path, names in theirs["names"].items() for name in missing_from(path, names)] == []
    assert list(inspect.signature(Trainer).parameters) == theirs["parameters"]


@pytest.mark.peer
def test_the_schedules_have_its_rates(theirs):
    for name, arguments, rates in theirs["schedules"]:
        schedule = getattr(paddletrainer.trainer_utils, name)(*arguments)
        for rate in rates:
            assert schedule() == pytest.approx(rate), name
            schedule.step()


def test_what_is_not_built_can_be_imported_and_says_so_when_it_is_used(tmp_path):
    from paddletrainer.trainer_callback import MoeExpertsGradScaleCallback

    class Own(MoeExpertsGradScaleCallback):
        pass

    with pytest.raises(UserError, match=r"does not have MoeExpertsGradScaleCallback\. The engine here reduces"):
        build(tmp_path, Line(), callbacks=[Own])
    with pytest.raises(UserError, match="override _load_from_checkpoint"):
        Trainer(Line(), resume_from_custom_func=print)


def test_a_flex_checkpoint_is_refused_by_name(tmp_path):
    (tmp_path / "checkpoint-2/model_state").mkdir(parents=True)
    with pytest.raises(UserError, match="is a flex checkpoint of PaddleFormers"):
        build(tmp_path, Line(), line_rows(2)).train(tmp_path / "checkpoint-2")


def test_a_processing_class_is_saved_with_the_model(tmp_path):
    args = paddletrainer.TrainingArguments(str(tmp_path))
    Trainer(Line(), args=args, processing_class=Config(size=3)).save_model(last_fc_to_hf=True)
    assert json.loads((tmp_path / "config.json").read_text()) == {"size": 3}
