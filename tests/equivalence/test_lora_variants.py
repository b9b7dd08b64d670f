"""DoRA, saved modules and new tokens give the one-process run on every layout, and resume exactly."""

import functools
import shutil

import numpy as np
import pytest

from tests.equivalence.layouts import parse, run_on, sweep
from tests.equivalence.test_tuning_recipes import weights
from tests.toy_text import TEMPLATE
from tests.tuning_runs import history, results, run, workspace

SOME = {"lora": True, "target_modules": "q_proj,v_proj,o_proj"}
# Each job has a family, a recipe and settings. The tokens take the 21 spare rows and 2 more, and occur in the rows.
JOBS = {
    "tied": ("llama3-tied", "finetune", SOME | {"modules_to_save": ".*norm"}),
    "dora": ("qwen2", "finetune", SOME | {"use_dora": True, "modules_to_save": "mlp"}),
    "full": ("llama", "finetune", {}),
    "quantized": ("gpt2", "finetune", {"lora": True, "use_dora": True, "weight_quantize_algo": "nf4"}),
    "routers": ("deepseek_v3", "finetune", {"lora": True, "modules_to_save": "gate"}),
    "dpo": ("llama3-tied", "dpo", SOME | {"max_seq_len": 44}),
    "dropout": ("llama", "finetune", SOME | {"use_dora": True, "lora_dropout": 0.3}),
}
TOKENS = [*(f"<t{index}>" for index in range(20)), "an", "AN", "ye"]


def train(layout, job, folder, output, **others):
    _, recipe, settings = JOBS[job]
    _, replicas, flags = parse(layout)
    batch = 4 // (replicas * flags.get("gradient_accumulation_steps", 1))
    schedule = {"max_steps": 3, "adam_epsilon": 1e-4, "save_strategy": "steps", "save_steps": 1, "do_eval": True}
    sizes = {"per_device_train_batch_size": batch, "per_device_eval_batch_size": 1}
    tokens = {"new_special_tokens_path": folder / "tokens.txt"}
    return run(recipe, folder, output, **settings | flags | schedule | sizes | tokens | others)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @functools.cache
    def output(job):
        folder = workspace(tmp_path_factory.mktemp(job), JOBS[job][0], TEMPLATE)
        (folder / "tokens.txt").write_text("\n".join(TOKENS))
        return train("one", job, folder, "alone")

    return output


def assert_same_run(output, expected):
    for key in ("loss", "grad_norm", "eval_loss"):
        assert history(output, key) == pytest.approx(history(expected, key), rel=1e-4)
    trained = weights(output)
    assert trained.keys() == weights(expected).keys()
    for name, weight in weights(expected).items():
        np.testing.assert_allclose(trained[name], weight, atol=1e-4, err_msg=name)


def assert_resumes_exactly(layout, job, output):
    trained = weights(output)
    for step in (2, 3):
        shutil.rmtree(output / f"checkpoint-{step}")
    run_on(layout, train, job, output.parent, output.name)
    np.testing.assert_equal(weights(output), trained)


@pytest.mark.parametrize(
    ("job", "layout"),
    [
        ("tied", "stage3"),
        *sweep(
            ("dora", "tp2+sp"),
            ("tied", "tp2+pp2+x2"),
            ("dora", "stage3+recompute"),
            ("full", "tp2+stage3"),
            ("quantized", "tp2+stage1"),
            ("routers", "ep2+stage2"),
            ("dpo", "pp2+x2"),
        ),
    ],
)
def test_the_same_run_and_an_exact_resume(alone, job, layout):
    output = run_on(layout, train, job, alone(job).parent, layout)[0]
    assert_same_run(output, alone(job))
    assert_resumes_exactly(layout, job, output)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["stage3", "tp2", "pp2+x2"])
def test_a_stored_adapter_is_trained_further_and_compared_with_its_base(alone, layout):
    folder, stored = alone("dpo").parent, {"lora_path": alone("dpo")}
    evaluated = run_on(layout, train, "dpo", folder, f"evaluated-{layout}", do_train=False, **stored)[0]
    assert results(evaluated)["eval_loss"] == pytest.approx(results(alone("dpo"))["eval_loss"], rel=1e-5)
    further = run_on(layout, train, "dpo", folder, f"further-{layout}", new_tokens="no", **stored)[0]
    assert_same_run(further, train("one", "dpo", folder, f"further-alone-{layout}", new_tokens="no", **stored))


@pytest.mark.sweep
def test_recompute_and_a_resume_draw_the_same_dropout(alone):
    folder = alone("dropout").parent
    assert_same_run(train("recompute", "dropout", folder, "recompute"), alone("dropout"))
    plain, recomputed = (run_on(layout, train, "dropout", folder, layout)[0] for layout in ("tp2", "tp2+recompute"))
    assert_same_run(recomputed, plain)
    assert_resumes_exactly("tp2+recompute", "dropout", recomputed)
