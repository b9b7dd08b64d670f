"""Runs that were begun in PaddleNLP."""

import json
import os
import pickle
import runpy
import subprocess

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from paddletrainer import Trainer, TrainingArguments, UserError, get_last_checkpoint
from paddletrainer.models import AutoModelForCausalLM
from tests import toys
from tests.resuming import build, run, warnings_of
from tests.unit.checkpoint import paddlenlp_job


def test_its_own_classic_checkpoint_gives_its_uninterrupted_run(shared, tmp_path, capsys, caplog):
    folder = shared / "paddlenlp/checkpoint"
    paddle.nn.Linear(1, 1)  # so that Paddle's generated names are not the stored ones
    runpy.run_path(str(folder / "job.py"))["main"]("paddletrainer", str(tmp_path), str(folder / "checkpoint-4"))
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert list(result["losses"]) == ["5", "6", "7", "8"]
    for key, expected in json.loads((folder / "uninterrupted.json").read_text()).items():
        for name, value in result[key].items():
            np.testing.assert_allclose(value, expected[name], rtol=0, atol=1e-6, err_msg=f"{key} {name}")
    assert ["random state" in warning for warning in warnings_of(caplog)] == [True]


@pytest.mark.slow
def test_its_llama_goes_on_in_the_built_in_model_and_loads_our_checkpoint(paddlenlp_python, tmp_path):
    subprocess.run([paddlenlp_python, "-I", paddlenlp_job.__file__, tmp_path], check=True, timeout=300)
    for kind in ("classic", "unified"):
        args = TrainingArguments(str(tmp_path / kind), **paddlenlp_job.SETTINGS)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / kind / "checkpoint-6")
        final = toys.weights(model)
        trainer = Trainer(model, args=args, train_dataset=paddlenlp_job.ROWS)
        trainer.train(tmp_path / kind / "checkpoint-3")
        expected = json.loads((tmp_path / kind / "losses.json").read_text())
        np.testing.assert_allclose(toys.logged(trainer, "loss"), expected[3:], atol=1e-5)
        for name, weight in toys.weights(model).items():
            np.testing.assert_allclose(weight, final[name], atol=1e-5, err_msg=name)


def write_classic(trainer, folder):
    """The files as PaddleNLP lays them out."""
    for name, holder in [("model_state.pdparams", trainer.model), ("optimizer.pdopt", trainer.optimizer)]:
        paddle.save(holder.state_dict(), str(folder / name))
    paddle.save(trainer.lr_scheduler.state_dict(), str(folder / "scheduler.pdparams"))
    trainer.state.save_to_json(folder / "trainer_state.json")


def write_unified(trainer, folder):
    write_classic(trainer, folder)
    slots = {
        f"{path}/{slot}_0": tensors[parameter.name].numpy()
        for slot, tensors in trainer.optimizer._accumulators.items()
        for path, parameter in trainer.model.named_parameters()
    }
    for part, tensors, classic in [
        ("model", toys.weights(trainer.model), "model_state.pdparams"),
        ("optimizer", slots, "optimizer.pdopt"),
    ]:
        save_file(tensors, folder / (file := f"{part}-00001-of-00001.safetensors"), {"format": "np"})
        (folder / f"{part}.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, file)}))
        (folder / classic).unlink()


def begun(folder, steps, write=write_classic):
    """The uninterrupted run of twelve steps, which leaves PaddleNLP's checkpoints at `steps`."""
    trainer = build(folder, toys.Net(), max_steps=12, save_steps=0)

    def save(event):
        if event.state.global_step in steps:
            write(trainer, folder / f"checkpoint-{event.state.global_step}")

    trainer.add_callback(toys.on(step_end=save))
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("write", "step"), [(write_classic, 3), (write_unified, 3), (write_classic, 8), (write_classic, 10)]
)
def test_the_newest_is_found_and_says_whether_it_is_exact(tmp_path, caplog, write, step):
    whole = begun(tmp_path, [step], write)
    resumed = run(tmp_path, True, model=toys.Net(), max_steps=12, save_steps=0)
    np.testing.assert_equal(toys.weights(resumed.model), toys.weights(whole.model))
    assert any("not exact" in warning for warning in warnings_of(caplog)) == (step >= 8)


def test_a_run_of_several_processes_is_not_exact(tmp_path, caplog):
    begun(tmp_path, [3])
    (tmp_path / "checkpoint-3/rng_state_2.pth").write_text("never opened")
    run(tmp_path, True, model=toys.Net(), max_steps=4)
    assert any("not exact" in warning for warning in warnings_of(caplog))


def test_master_weights_are_taken(tmp_path):
    begun(tmp_path, [3])
    folder, model = tmp_path / "checkpoint-3", toys.Net().to(dtype="bfloat16")
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
    optimizer._create_accumulators(paddle.static.default_main_program().global_block(), model.parameters())
    optimizer._master_weights[model.ln.bias.name] += 1.0001
    paddle.save(model.state_dict(), str(folder / "model_state.pdparams"))
    paddle.save(optimizer.state_dict(), str(folder / "optimizer.pdopt"))
    resumed = run(tmp_path, True, model=toys.Net(), max_steps=3)
    np.testing.assert_array_equal(resumed.model.ln.bias.numpy(), np.float32(1.0001))
    assert resumed.engine.stored.slots()["ln.bias"].keys() == {"moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"}


def test_half_written_ones_are_passed_over(tmp_path, caplog):
    begun(tmp_path, [2, 3, 4])
    (tmp_path / "checkpoint-4/scheduler.pdparams").unlink()
    assert get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-3")
    os.truncate(tmp_path / "checkpoint-3/optimizer.pdopt", 100)
    assert run(tmp_path, True, model=toys.Net(), max_steps=2).state.global_step == 2
    assert "checkpoint-3/optimizer.pdopt" in warnings_of(caplog)[0]


@pytest.mark.parametrize(
    "names", [("model_state.pdparams", "model_state.tp00.pdparams"), ("optimizer.pdopt", "optimizer.shard00.pdopt")]
)
def test_one_that_is_split_by_rank_is_refused_with_the_way_to_convert_it(tmp_path, names):
    begun(tmp_path, [3])
    os.rename(*(tmp_path / "checkpoint-3" / name for name in names))
    with pytest.raises(UserError, match=f"{names[1]}.*unified_checkpoint=true"):
        run(tmp_path, True)


@pytest.mark.parametrize("name", ["model_state.pdparams", "optimizer.pdopt", "scheduler.pdparams"])
def test_no_pickle_runs_code(tmp_path, name):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    begun(tmp_path, [3])
    (tmp_path / "checkpoint-3" / name).write_bytes(pickle.dumps({"w": MakesFolder()}))
    with pytest.raises(UserError, match=name):
        run(tmp_path, tmp_path / "checkpoint-3")
    assert not (tmp_path / "made").exists()
