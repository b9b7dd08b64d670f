"""What a run does with the checkpoints and files that an earlier run has left in `output_dir`."""

import json
import shutil

import pytest

from paddletrainer import cli
from paddletrainer.checkpoint.manifest import Manifest, seal
from tests import resuming
from tests.toy_text import TEMPLATE, write_rows
from tests.tuning_runs import ROWS, command, history, results, run, workspace

pytestmark = pytest.mark.slow

BY_EPOCHS = {"max_steps": -1, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}


def without_record(folder, keep=None, **settings):
    """Train on 8 rows, 2 updates an epoch, and remove the records. With `keep`, the run was killed after that step."""
    output = run("finetune", workspace(folder), **settings)
    for path in list(output.iterdir()):
        if path.is_file():
            if keep:
                path.unlink()
        elif keep and int(path.name.removeprefix("checkpoint-")) > keep:
            shutil.rmtree(path)
        else:
            content = json.loads((path / "run.json").read_text())
            del content["record"]
            (path / "run.json").write_text(json.dumps(content))
            Manifest.write(path, seal(path, Manifest.open(path).files))
    return output


def grow_data(folder):
    write_rows(folder / "rows/train.json", ROWS)


def contents(output):
    return {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}


def named_changes(caplog):
    return ["had 2 updates and now has 3" in warning for warning in resuming.warnings_of(caplog)]


@pytest.mark.parametrize(
    ("keep", "strategy", "steps"), [(1, "steps", 1 + 6), (2, "steps", 2 + 3), (2, "epoch", 2 + 3), (3, "steps", 3 + 3)]
)
def test_a_run_without_a_record_names_changed_data_and_resumes(tmp_path, caplog, keep, strategy, steps):
    settings = BY_EPOCHS | {"save_strategy": strategy}
    without_record(tmp_path, keep, **settings)
    grow_data(tmp_path)
    assert len(history(run("finetune", tmp_path, **settings), "loss")) == steps
    assert named_changes(caplog) == [True]


def test_another_global_batch_is_not_taken_for_other_data(tmp_path, caplog):
    without_record(tmp_path, 1, **BY_EPOCHS)
    assert len(history(run("finetune", tmp_path, per_device_train_batch_size=2, **BY_EPOCHS), "loss")) == 1 + 2 + 4
    assert ["global batch has changed" in warning for warning in resuming.warnings_of(caplog)] == [True]


@pytest.mark.parametrize("length", [{}, {"num_train_epochs": 1.5}, {"max_steps": 3}])
def test_a_finished_run_without_a_record_is_left_alone(tmp_path, caplog, length):
    before = contents(without_record(tmp_path, **BY_EPOCHS | length))
    grow_data(tmp_path)
    assert contents(run("finetune", tmp_path, **BY_EPOCHS | length)) == before
    assert named_changes(caplog) == [True]


def test_a_model_that_finished_after_its_last_checkpoint_is_kept_until_more_is_asked_for(tmp_path, capsys):
    settings = BY_EPOCHS | {"save_steps": 3}
    before = contents(output := without_record(tmp_path, **settings))
    grow_data(tmp_path)
    assert cli.main(command("finetune", tmp_path, **settings)) == 1
    assert "had 2 updates and now has 3" in capsys.readouterr().err
    assert contents(output) == before
    assert len(history(run("finetune", tmp_path, **settings | {"num_train_epochs": 3}), "loss")) == 3 + 6


@pytest.mark.parametrize("lora", [False, True])
def test_an_overwritten_run_leaves_nothing_beside_the_new_model(tmp_path, lora):
    output = run("finetune", workspace(tmp_path, template=TEMPLATE), lora=lora, do_eval=True)
    assert (output / "generation_config.json").is_file()
    earlier = results(output)
    run("finetune", tmp_path, lora=lora, chat_template="none", overwrite_output_dir=True)
    fresh = run("finetune", tmp_path, "fresh", lora=lora, chat_template="none")
    assert {path.name for path in output.iterdir()} == {path.name for path in fresh.iterdir()} | {"overwritten"}
    assert results(output).keys() == results(fresh).keys()
    assert results(output / "overwritten") == earlier


def test_results_that_a_script_saves_before_it_trains_stay(tmp_path):
    trainer = resuming.build(tmp_path, max_steps=1, overwrite_output_dir=True)
    trainer.save_metrics("baseline", {"score": 1})
    trainer.train()
    assert results(tmp_path) == {"score": 1}


@pytest.mark.parametrize(("name", "status"), [("training_args.json", 0), ("tokenizer.json", 1)])
def test_a_folder_in_the_way_of_a_file_does_not_cost_the_final_model(tmp_path, caplog, capsys, name, status):
    fresh, output = run("finetune", workspace(tmp_path), "fresh"), tmp_path / "out"
    (output / name).mkdir(parents=True)
    assert cli.main(command("finetune", tmp_path)) == status
    assert (output / "model.safetensors").read_bytes() == (fresh / "model.safetensors").read_bytes()
    assert (output / name).is_dir() and (output / f"{name}.new").is_file()
    assert f"{name} is a folder" in caplog.text + capsys.readouterr().err
