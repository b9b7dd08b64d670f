"""Evaluation by generation through the commands, in one process."""

import json
import shutil
import signal
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddletrainer import EMACallback, SFTConfig, SFTTrainer, cli
from paddletrainer.models.generation.sampling import TokenChooser
from paddletrainer.recipes.generation_eval.metrics import BUILT_IN
from tests.answering_runs import ANSWERS, DEV, GENERATING, REFERENCES, answers, evaluate, learned_workspace
from tests.tuning_runs import command, history, results, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return learned_workspace(tmp_path_factory.mktemp("answers"), "llama")


def column(output, key):
    return [row[key] for row in answers(output)]


@pytest.mark.parametrize("settings", [{}, {"zero_padding": True, "max_length": 40, "per_device_eval_batch_size": 2}])
def test_each_reply_is_answered_and_scored(folder, tmp_path, settings):
    output = evaluate("finetune", folder, tmp_path, **settings)
    assert (column(output, "output"), column(output, "tgt")) == (ANSWERS, REFERENCES)
    assert column(output, "src")[2] == "<s><|user|>b?<|end|>\n<|assistant|>B B<|end|>\n<|user|>c?<|end|>\n<|assistant|>"
    assert (results(output)["eval_exact_match"], results(output)["eval_cut_answers"]) == (5 / 7, 0)


def test_rouge_and_bleu_are_logged_for_the_test_rows_too(folder, tmp_path):
    pytest.importorskip("rouge_score"), pytest.importorskip("sacrebleu")
    test = {"do_predict": True, "test_dataset_path": folder / "rows" / "train.json"}
    found = results(evaluate("finetune", folder, tmp_path, generation_metrics="rouge,bleu", **test))
    assert found["eval_rouge1"] == found["eval_rougel"] == pytest.approx((5 + 2 / 3) / 7)
    assert found["eval_bleu4"] == pytest.approx(np.exp(1 - 12 / 11) * (10 / 11) ** 0.25)
    assert (found["test_rouge1"], found["test_bleu4"]) == (1, 1)
    assert len(answers(tmp_path, "test_generated_output.json")) == 5


def test_dpo_scores_against_the_chosen_answer(folder, tmp_path):
    output = evaluate("dpo", folder, tmp_path, max_seq_len=64)
    assert column(output, "tgt") == ["A", "C", "D D D D", "E", "A x", "F"]
    assert results(output)["eval_exact_match"] == 4 / 6


def test_cut_answers_and_cut_references_are_reported(folder, tmp_path, caplog):
    output = evaluate("finetune", folder, tmp_path / "answers", max_new_tokens=4)
    assert [(row["output"], row["tgt"]) for row in answers(output) if row["is_cut"]] == [("D D ", "D D D D")]
    assert results(output)["eval_cut_answers"] == 1 / 7
    assert "1 of 7 generated answers did not end within max_new_tokens (4)" in caplog.text
    assert "1 of 7 reference answers are longer than max_new_tokens (4)" in caplog.text
    evaluate("finetune", folder, tmp_path / "references", max_length=12)
    assert "1 of 6 reference answers do not end with a stop token" in caplog.text


def test_max_evaluate_steps_limits_the_answers_too(folder, tmp_path):
    output = evaluate("finetune", folder, tmp_path, max_evaluate_steps=2, per_device_eval_batch_size=1)
    assert column(output, "tgt") == REFERENCES[:3]


def python_trainer(folder, output, settings=None, **keywords):
    quiet = {"disable_tqdm": True, "save_strategy": "no", "data_cache": str(folder / "cache"), "max_new_tokens": 8}
    args = SFTConfig(str(output), eval_with_do_generation=True, **quiet, **settings or {})
    rows = [{"messages": messages} for messages in DEV]
    return SFTTrainer(str(folder / "learned"), args, train_dataset=rows, eval_dataset=rows, **keywords)


def test_functions_in_python_get_texts_and_compute_metrics_gets_ids(folder, tmp_path, caplog):
    def accuracy(predictions, references):
        assert (predictions, references) == (ANSWERS, REFERENCES)
        return 0.25

    def compute_metrics(given):
        texts = [[trainer.tokenizer.decode(row[row != -100]) for row in ids] for ids in given]
        return {"are_right": texts == [ANSWERS, REFERENCES]}

    trainer = python_trainer(folder, tmp_path, {"generation_metrics": [accuracy]}, compute_metrics=compute_metrics)
    metrics = trainer.evaluate()
    assert (metrics["eval_accuracy"], metrics["eval_are_right"]) == (0.25, 1)
    assert "replaces the recipe's own eval_accuracy" in caplog.text


def test_answers_come_from_the_averaged_weights_as_the_loss_does(folder, tmp_path):
    ruinous = {"max_steps": 1, "learning_rate": 1.0, "generation_metrics": "exact_match"}
    trainer = python_trainer(folder, tmp_path, ruinous, callbacks=[EMACallback(0.99999)])
    trainer.train()
    assert trainer.evaluate()["eval_exact_match"] == 5 / 7
    trainer.remove_callback(EMACallback)
    assert trainer.evaluate()["eval_exact_match"] == 0


def test_a_function_of_a_config_chooses_the_checkpoint(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "scoring.py").write_text(
        "errors = iter([3, 1, 2, 1])\ndef wrong(answers, references): return next(errors)"
    )
    best = {"metric_for_best_model": "wrong", "greater_is_better": False, "load_best_model_at_end": True}
    steps = {"max_steps": 3, "evaluation_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    metrics = {"generation_metrics": f"{tmp_path}/scoring.py:wrong", "max_new_tokens": 1}
    output = run("finetune", folder, tmp_path / "out", **GENERATING, **best, **steps, **metrics)
    assert history(output, "eval_wrong") == [3, 1, 2, 1]
    assert json.loads((output / "trainer_state.json").read_text())["best_model_checkpoint"].endswith("checkpoint-2")


def test_a_signal_ends_generation_at_the_next_token(folder, tmp_path, monkeypatch):
    start = {"model_name_or_path": folder / "learned", "generation_metrics": "exact_match", "learning_rate": 1e-9}
    settings = GENERATING | start | {"evaluation_strategy": "steps", "eval_steps": 1, "save_strategy": "steps"}
    choose, calls = TokenChooser.choose, []
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(
            TokenChooser, "choose", lambda *a: calls.append(signal.raise_signal(signal.SIGTERM)) or choose(*a)
        )
        run("finetune", folder, tmp_path, **settings)
    assert len(calls) == 1
    assert history(tmp_path / "checkpoint-1", "eval_exact_match") == []
    assert history(run("finetune", folder, tmp_path, **settings), "eval_exact_match")[:2] == [5 / 7] * 2


@pytest.mark.sweep
def test_sampling_and_a_random_metric_change_neither_training_nor_a_resume(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "luck.py").write_text("import paddle\ndef luck(answers, references): return paddle.rand([1]).item()")
    steps = {"max_steps": 3, "evaluation_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    plain = steps | {"do_eval": True, "hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
    sampling = plain | GENERATING | {"top_k": 0, "max_new_tokens": 3, "generation_metrics": f"{tmp_path}/luck.py:luck"}

    def weights(output):
        return {name: values.tobytes() for name, values in load_file(output / "model.safetensors").items()}

    expected = weights(run("finetune", folder, tmp_path / "plain", **plain))
    output = run("finetune", folder, tmp_path / "out", **sampling)
    assert weights(output) == expected
    sampled, scores = answers(output), history(output, "eval_luck")
    for step in (2, 3):
        shutil.rmtree(output / f"checkpoint-{step}")
    (output / "generated_output.json").unlink()
    (output / "trainer_state.json").unlink()
    assert weights(run("finetune", folder, output, **sampling)) == expected
    assert (answers(output), history(output, "eval_luck")) == (sampled, scores)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"generation_metrics": "bleu"}, "paddletrainer[metrics]"),
        ({"metric_for_best_model": "bleu4"}, "paddletrainer[metrics]"),
        ({"generation_metrics": "absent.py:score"}, "there is no file absent.py"),
        ({"generation_metrics": "exact_match", "metric_for_best_model": "rouge1"}, "exact_match, cut_answers"),
        ({"eval_with_do_generation": False, "metric_for_best_model": "exact_match"}, "set eval_with_do_generation"),
        ({"autoregressive": True}, "needs prompts"),
    ],
)
def test_a_run_that_could_not_score_does_not_start(folder, tmp_path, monkeypatch, capsys, settings, message):
    for metric in ("rouge", "bleu"):
        monkeypatch.setitem(sys.modules, BUILT_IN[metric].library, None)
    assert cli.main(command("finetune", folder, tmp_path / "out", **(GENERATING | settings))) != 0
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
