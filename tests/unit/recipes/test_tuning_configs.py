"""Our example configs, and PaddleNLP's own."""

import csv
import json
import math
from pathlib import Path

import pytest

from paddletrainer import cli
from paddletrainer.arguments import planning
from paddletrainer.arguments.fields import describe
from paddletrainer.recipes import dpo, finetune, reward
from tests.equivalence.layouts import sweep
from tests.tuning_runs import flags, history, paths, results, workspace

ROOT = Path(__file__).parents[3]
RECIPES = {"finetune": finetune.Finetune, "dpo": dpo.DPO, "reward": reward.Reward}
EXAMPLES = sorted(file for file in (ROOT / "llm" / "config").glob("*.json") if "pretrain" not in file.name)
THEIRS = sorted(file for file in ROOT.parent.glob("shared/paddlenlp/configs/*/*.json") if "pretrain" not in file.name)
REFUSED = ("dpo_beta",)


def recipe_of(config):
    return next((name for name in ("dpo", "reward") if name in config.name), "finetune")


@pytest.mark.parametrize("name", ["finetune", "dpo"])
def test_every_key_of_paddlenlps_script_is_known(shared, name):
    with open(shared / "paddlenlp" / "script_arguments.tsv", encoding="utf-8") as table:
        keys = {row["name"] for row in csv.DictReader(table, delimiter="\t") if row["script"] == name}
    assert keys and keys - {key for part in RECIPES[name].arguments for key in describe(part)} == set()


def test_there_are_examples_of_each_recipe():
    assert set(map(recipe_of, EXAMPLES)) == set(RECIPES)


@pytest.mark.parametrize("config", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_fits_its_machine(config, monkeypatch):
    monkeypatch.chdir(ROOT)
    recipe, processes = RECIPES[recipe_of(config)], 8 if "8gpu" in config.name else 1
    with planning(processes):
        job = recipe(recipe.parse([str(config)]))
    assert job.args.layout.processes == processes
    assert processes == 8 or (job.chooser.choose("train") and job.chooser.choose("dev"))


@pytest.mark.slow
@pytest.mark.parametrize("config", [*EXAMPLES, *sweep(*THEIRS)], ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_config_trains_and_evaluates_or_names_the_key_that_is_refused(tmp_path, capsys, config):
    recipe, written = recipe_of(config), json.loads(config.read_text())
    degrees = {f"{axis}_parallel_degree": 1 for axis in ("tensor", "pipeline", "sharding", "expert")}
    status = cli.main([recipe, str(config), *flags(paths(recipe, workspace(tmp_path)) | degrees | {"max_steps": 1})])
    if refused := [key for key in REFUSED if written.get(key)]:
        error = capsys.readouterr().err
        assert status == 1
        assert all(key in error for key in refused)
        return
    assert status == 0
    assert math.isfinite(results(tmp_path / "out")["train_loss"])
    assert not written["do_eval"] or math.isfinite(history(tmp_path / "out", "eval_loss")[-1])


def test_a_recipe_may_find_its_own_files(tmp_path):
    (own := tmp_path / "own.jsonl").write_text('{"input_ids": [1, 2, 3], "labels": [2, 3, 4]}\n' * 3)

    class WithOwnFiles(finetune.Finetune):
        def files(self, split):
            return [own]

    recipe = WithOwnFiles(WithOwnFiles.parse(flags(paths("finetune", workspace(tmp_path)) | {"do_train": True})))
    recipe.prepare()
    assert len(recipe.splits["train"]) == 3
