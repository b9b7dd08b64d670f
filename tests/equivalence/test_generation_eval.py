"""Evaluation by generation gives the answers and the scores of one process on every layout."""

import pytest

from tests.answering_runs import ANSWERS, answers, evaluate, learned_workspace
from tests.equivalence.layouts import parse, run_on, sweep
from tests.tuning_runs import history

#: Each job first makes one small update, so that it evaluates in the middle of training too.
JOBS = {
    "greedy": ("finetune", {"zero_padding": True, "max_length": 40, "max_new_tokens": 6}),
    "sampling": ("finetune", {"model_name_or_path": "model", "top_k": 20, "top_p": 0.9, "max_new_tokens": 3}),
    "dpo-lora": ("dpo", {"lora": True, "max_seq_len": 64, "max_new_tokens": 6}),
}


def generate(layout, job, folder):
    recipe, settings = JOBS[job]
    _, replicas, flags = parse(layout)
    start = {"model_name_or_path": folder / settings.get("model_name_or_path", "learned")}
    update = {"do_train": True, "max_steps": 1, "learning_rate": 1e-5, "evaluation_strategy": "steps", "eval_steps": 1}
    # With three answers in a batch, two data ranks leave one of them without a question in the last round.
    sizes = {"per_device_train_batch_size": 4 // replicas, "per_device_eval_batch_size": 3}
    return evaluate(recipe, folder, f"{job}-{layout}", **(settings | start | flags | update | sizes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return learned_workspace(tmp_path_factory.mktemp("answers"), "qwen3_moe")


@pytest.mark.parametrize(
    ("job", "layout"),
    [
        ("greedy", "stage3+ep2"),
        ("sampling", "pp2+loader"),
        *sweep(*[("greedy", each) for each in ("dp2", "stage1", "stage2", "stage3", "ep2", "tp2+sp", "cp2", "pp2")]),
        *sweep(*[("sampling", each) for each in ("stage3", "ep2", "tp2+loader", "cp2+ep2")]),
        *sweep(("dpo-lora", "stage3"), ("dpo-lora", "pp2+loader"), ("sampling", "dp2")),
        *sweep(("greedy", "stage3+tp2+ep2"), ("greedy", "dp2+pp2+ep2+loader")),
    ],
)
def test_the_same_answers_and_scores(folder, job, layout):
    if not (expected := folder / f"{job}-one").exists():
        generate("one", job, folder)
    if job == "greedy":
        assert [row["output"] for row in answers(expected)] == [answer[:6] for answer in ANSWERS]
    output = run_on(layout, generate, job, folder)[0]
    assert answers(output) == answers(expected)
    for key in ("eval_exact_match", "eval_cut_answers"):
        assert history(output, key) == history(expected, key) and len(history(output, key)) == 2
