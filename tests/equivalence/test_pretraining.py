import shutil

import pytest

from tests.equivalence.layouts import parse, run_on
from tests.unit.recipes.pretraining import logged, results, run, write_corpus

SETTINGS = {"do_eval": True, "do_predict": True, "eval_steps": 2, "eval_iters": 1, "save_steps": 2, "split": "4,3,3"}


def pretrain_on(layout, folder, out):
    _, replicas, flags = parse(layout)
    batch = 4 // replicas // flags.get("gradient_accumulation_steps", 1)
    run(folder, out, per_device_train_batch_size=batch, **SETTINGS, **flags)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretraining")
    write_corpus(folder)
    pretrain_on("one", folder, "one")
    return folder


def assert_as_in_one_process(out):
    for key in ("loss", "grad_norm", "eval_ppl"):
        assert logged(out, key) == pytest.approx(logged(out.parent / "one", key), rel=1e-4)
    assert results(out)["test_ppl"] == pytest.approx(results(out.parent / "one")["test_ppl"], rel=1e-4)


@pytest.mark.parametrize("layout", ["dp2", "stage2", "stage3", "tp2+sp+loader", "pp2+x2"])
def test_a_layout_gives_the_run_of_one_process(folder, layout):
    run_on(layout, pretrain_on, folder, layout)
    assert_as_in_one_process(folder / layout)


def test_a_run_moves_to_another_layout(folder):
    shutil.copytree(folder / "one/checkpoint-2", folder / "moved/checkpoint-2")
    run_on("tp2+pp2+x2+loader", pretrain_on, folder, "moved")
    assert_as_in_one_process(folder / "moved")
