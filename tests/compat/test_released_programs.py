"""Programs that were written against an earlier release, in ways that the file of the surface does not hold."""

import importlib
import inspect
import pickle
from pathlib import Path

import pytest

import paddletrainer
from paddletrainer import PdArgumentParser
from paddletrainer.models import AutoConfig
from paddletrainer.recipes import finetune
from tests.tuning_runs import REFERENCE, command, workspace


def test_pickled_configs_and_timers_load():
    """The first release wrote this file. Never write it again."""
    config, lora, timers = pickle.loads((Path(__file__).parent / "released_pickles/configs.pickle").read_bytes())
    assert config.spec() == AutoConfig.from_pretrained(REFERENCE / "llama").spec()
    assert lora.r == 3
    assert isinstance(timers, paddletrainer.Timers)


def test_the_fields_of_a_subclass_of_the_arguments_keep_their_positions():
    assert list(inspect.signature(paddletrainer.Seq2SeqTrainingArguments).parameters).index("sortish_sampler") == 140


def test_a_script_sets_fine_tuning_up_and_runs_it_itself(tmp_path):
    from paddletrainer.recipes.training import run_trainer

    trainer, prepared = finetune.set_up(command("finetune", workspace(tmp_path), do_eval=True)[1:])
    before = trainer.evaluate()["eval_loss"]
    assert run_trainer(trainer, prepared.test)["eval_loss"] != pytest.approx(before)
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize(("name", "groups"), [("finetune", 5), ("dpo", 5), ("pretrain", 3)])
def test_a_script_unpacks_as_many_groups_of_settings_as_before(name, groups, tmp_path):
    own = {"finetune": "--dataset_name_or_path rows --top_k 1", "dpo": "", "pretrain": "--input_dir rows --max_steps 1"}
    words = ["--model_name_or_path", "model", "--output_dir", str(tmp_path), "--do_train", *own[name].split()]
    parsed = PdArgumentParser(importlib.import_module(f"paddletrainer.recipes.{name}").ARGUMENTS).parse_command(words)
    assert len(parsed) == groups and parsed[0].model_name_or_path == "model" and parsed[-1].do_train
