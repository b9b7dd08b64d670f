"""A weighted mixture with a dev share gives the one-process run on other layouts, and resumes exactly."""

import json
import shutil

import numpy as np
import pytest

from paddletrainer import cli
from tests.equivalence.layouts import parse, run_on
from tests.equivalence.test_tuning_recipes import weights
from tests.toy_text import write_rows
from tests.tuning_runs import PAIRS, ROWS, WORDS, command, history, run, workspace

DATA = {"finetune": ROWS, "dpo": PAIRS, "pretrain": [{"text": f"{word} " * 5} for word in WORDS]}


def settings(layout, recipe, folder):
    _, replicas, flags = parse(layout)
    return flags | {
        "train_dataset_path": f"{folder}/{recipe}-a.jsonl,{folder}/{recipe}-b.jsonl",
        "train_dataset_prob": "0.4,0.6",
        "mix_strategy": "random",
        "num_samples_each_epoch": 10,
        "dev_dataset_path": "",
        "dev_share": 0.2,
        "do_eval": True,
        "max_seq_len": 32,
        "lora": recipe == "pretrain",
        "per_device_train_batch_size": 4 // (replicas * flags.get("gradient_accumulation_steps", 1)),
        "max_steps": 5,
        "adam_epsilon": 1e-4,
        "save_strategy": "steps",
        "save_steps": 2,
    }


def train(layout, recipe, folder, output):
    return run(recipe, folder, output, **settings(layout, recipe, folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        ("pretrain", "dp2+x2"),
        pytest.param("finetune", "stage2+release", marks=pytest.mark.sweep),
        pytest.param("dpo", "pp2+x2+loader", marks=pytest.mark.sweep),
        pytest.param("pretrain", "tp2+sp", marks=pytest.mark.sweep),
    ],
)
def test_the_same_run_and_an_exact_resume(tmp_path, capsys, recipe, layout):
    folder = workspace(tmp_path)
    write_rows(folder / f"{recipe}-a.jsonl", DATA[recipe][:8])
    write_rows(folder / f"{recipe}-b.jsonl", DATA[recipe][8:])
    alone, output = train("one", recipe, folder, "one"), run_on(layout, train, recipe, folder, "many")[0]
    for key in ("loss", "grad_norm", "eval_loss"):
        assert history(output, key) == pytest.approx(history(alone, key), rel=1e-4)
    assert json.loads((output / "trainer_state.json").read_text())["epoch"] > 1

    trained = weights(output)
    for checkpoint in output.glob("checkpoint-[45]"):
        shutil.rmtree(checkpoint)
    shutil.rmtree(folder / "cache")
    run_on(layout, train, recipe, folder, "many")
    for name, resumed in weights(output).items():
        np.testing.assert_array_equal(resumed, trained[name], err_msg=name)

    changed = settings("one", recipe, folder) | {"train_dataset_prob": "0.6,0.4"}
    assert cli.main(command(recipe, folder, "one", **changed)) != 0
    assert "train_dataset_prob was [0.4, 0.6] and is now [0.6, 0.4]" in capsys.readouterr().err
