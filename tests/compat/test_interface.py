import importlib
import pickle
import time

import numpy as np
import paddle
import pytest
from numpy.testing import assert_equal

import paddletrainer
from paddletrainer import CompressionArguments, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, UserError
from tests.toys import Bigram, Echo, Line, Net, Padding, Stream, build, line_rows, logged, points

NAMES = {
    "": "Trainer TrainingArguments PdArgumentParser strtobool TrainerCallback TrainerState TrainerControl "
    "CallbackHandler DefaultFlowCallback ProgressCallback PrinterCallback EarlyStoppingCallback TrainOutput "
    "PredictionOutput EvalPrediction IntervalStrategy SchedulerType ShardingOption set_seed speed_metrics "
    "get_last_checkpoint get_scheduler default_logdir get_timers set_timers disable_timers Timers RuntimeTimer "
    "log_trainer_start set_hyrbid_parallel_seed Seq2SeqTrainer Seq2SeqTrainingArguments CompressionArguments",
    ".trainer": "Trainer DEFAULT_CALLBACKS TRAINER_STATE_NAME has_length",
    ".training_args": "TrainingArguments default_logdir",
    ".argparser": "PdArgumentParser strtobool",
    ".trainer_callback": "TrainerCallback TrainerState TrainerControl CallbackHandler DefaultFlowCallback",
    ".trainer_utils": "OptimizerNames EvalLoopOutput IterableDatasetShard has_length PREFIX_CHECKPOINT_DIR "
    "find_batch_size get_last_checkpoint set_seed speed_metrics ShardingOption",
    ".plugins.timer": "get_timers set_timers RuntimeTimer",
    ".integrations": "VisualDLCallback TensorBoardCallback WandbCallback TrainerCallback rewrite_logs "
    "INTEGRATION_TO_CALLBACK",
    ".utils.doc": "add_start_docstrings",
    ".utils.helper": "nested_concat nested_numpify nested_truncate",
    ".trainer_seq2seq": "Seq2SeqTrainer",
    ".training_args_seq2seq": "Seq2SeqTrainingArguments",
    ".compression_args": "CompressionArguments",
}


@pytest.mark.parametrize("path", NAMES)
def test_each_name_is_where_scripts_look_for_it(path):
    module = importlib.import_module(f"paddletrainer{path}")
    for name in NAMES[path].split():
        assert getattr(module, name) is getattr(paddletrainer, name, getattr(module, name))


def test_all_that_is_exported_exists():
    assert all(getattr(paddletrainer, name).__name__ == name for name in paddletrainer.__all__)


OVERRIDABLE = (
    "evaluate evaluation_loop compute_loss training_step prediction_step get_train_dataloader get_eval_dataloader "
    "get_test_dataloader _get_train_sampler _get_eval_sampler create_optimizer_and_scheduler create_scheduler "
    "create_optimizer save_model _save _save_checkpoint _load_from_checkpoint log metrics_format "
    "is_world_process_zero is_local_process_zero autocast_smart_context_manager _prepare_inputs _wrap_model "
    "_nested_gather _get_learning_rate _maybe_log_save_evaluate _is_iterable_dataset _remove_unused_columns"
)


def test_every_override_is_called(tmp_path):
    called = set()

    def spy(name):
        def method(self, *args, **kwargs):
            called.add(name)
            return getattr(Trainer, name)(self, *args, **kwargs)

        return method

    kind = type("Spying", (Trainer,), {name: spy(name) for name in OVERRIDABLE.split()})
    settings = {"evaluation_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = build(tmp_path, Line(), line_rows(4), kind, eval_dataset=line_rows(2), **settings)
    trainer.train()
    trainer.log_metrics("test", trainer.predict(line_rows(2)).metrics)
    assert called == set(OVERRIDABLE.split())


def test_overrides_may_have_other_signatures(tmp_path):
    positions = []

    class Own(Trainer):
        def evaluate(self, examples=None, eval_dataset=None, metric_key_prefix="eval", ignore_keys=None):
            assert examples is None
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

        def compute_loss(self, model, inputs):
            return (model(inputs["x"]) - inputs.pop("labels")).square().mean()

        def training_step(self, model, inputs, step_control=0):
            positions.append(step_control)
            assert not self._enable_delay_scale_loss()
            return super().training_step(model, inputs)

    settings = {"eval_dataset": {"a": points(2)}, "evaluation_strategy": "epoch", "gradient_accumulation_steps": 2}
    trainer = build(tmp_path, Net(), points(6), Own, **settings)
    trainer.train()
    assert positions == [0, 1, 0]
    assert len(logged(trainer, "eval_a_loss")) == 1


def test_attributes_may_be_assigned_after_construction(tmp_path):
    model = Net()
    trainer = build(tmp_path, model, points(2))
    trainer.optimizer = paddle.optimizer.SGD(0.25, parameters=model.parameters())
    trainer.criterion = lambda outputs, labels: 7 + 0 * outputs.sum()
    trainer.compute_metrics = lambda prediction: {"rows": len(prediction.label_ids)}
    assert trainer.train().training_loss == 7
    assert logged(trainer, "learning_rate") == [0.25]
    assert trainer.evaluate(points(3))["eval_rows"] == 3


def test_a_model_assigned_later_is_the_one_that_trains_evaluates_and_is_saved(tmp_path):
    trainer = build(tmp_path, Net(), points(2), learning_rate=0.5, num_train_epochs=1)
    trainer.train()
    trainer.model, trainer.train_dataset = Line(), line_rows(2)
    assert trainer.evaluate(line_rows(2))["eval_loss"] == 4
    trainer.train()
    trainer.save_model()
    assert paddle.load(str(tmp_path / "model_state.pdparams"))["w"].item() == pytest.approx(0.5, rel=1e-4)


def test_another_model_may_stand_in_for_the_evaluations_of_a_run(tmp_path):
    class Own(Trainer):
        def evaluate(self, **keywords):
            trained, self.model = self.model, Line()
            metrics = super().evaluate(**keywords)
            self.model = trained
            return metrics

    settings = {"eval_dataset": line_rows(2), "evaluation_strategy": "steps", "max_steps": 2}
    trainer = build(tmp_path, Line(), line_rows(2), Own, **settings)
    trainer.optimizer = paddle.optimizer.SGD(0.25, parameters=trainer.model.parameters())
    trainer.train()
    assert (logged(trainer, "loss"), logged(trainer, "eval_loss")) == ([4, 1], [4, 4])


def test_an_override_may_do_its_own_logging_evaluating_and_saving(tmp_path):
    class Own(Trainer):
        def _maybe_log_save_evaluate(self, tr_loss, model, epoch, ignore_keys_for_eval, **kwargs):
            if self.control.should_log:
                self._total_loss_scalar += tr_loss.item()
                self.log({"loss": tr_loss.item() / (self.state.global_step - self._globalstep_last_logged)})
                tr_loss.zero_()
                self._globalstep_last_logged = self.state.global_step
            if self.control.should_save:
                self._save_checkpoint(model, metrics=self.evaluate())
                self.control.should_save = False

    rows = [{"labels": float(number)} for number in range(8)]
    settings = {"logging_steps": 2, "save_strategy": "steps", "save_steps": 2, "metric_for_best_model": "loss"}
    trainer = build(tmp_path, Echo(), rows, Own, eval_dataset=rows, dataloader_shuffle=False, max_steps=4, **settings)
    trainer.train()
    assert logged(trainer, "loss") == [1.5, 5.5]
    assert (trainer.state.best_metric, trainer.state.best_model_checkpoint) == (3.5, str(tmp_path / "checkpoint-2"))


def test_a_hook_that_is_never_called_gets_a_warning(tmp_path, caplog):
    build(tmp_path, Line(), kind=type("Own", (Trainer,), {"_load_rng_state": lambda self, checkpoint: None}))
    assert "Own defines _load_rng_state, which this Trainer never calls" in caplog.text


def test_compression_arguments_serve_ordinary_training(tmp_path):
    args = CompressionArguments(str(tmp_path), strategy="ptq", width_mult_list=["3/4"], max_steps=10, logging_steps=1)
    trainer = build(tmp_path, Line(), line_rows(2), args=pickle.loads(pickle.dumps(args)))
    trainer.train()
    assert logged(trainer, "learning_rate")[:2] == [0, 5e-5]
    with pytest.raises(UserError, match="do_compress"):
        CompressionArguments(str(tmp_path), do_compress=True)


def test_seq2seq_predicts_generated_ids(tmp_path):
    class Repeats(Bigram):
        def generate(self, input_ids, attention_mask, max_length, num_beams=1):
            return input_ids * num_beams, None

    args = Seq2SeqTrainingArguments(str(tmp_path), predict_with_generate=True, generation_max_length=3)
    trainer = build(tmp_path, Repeats(), kind=Seq2SeqTrainer, args=args, tokenizer=Padding())
    rows = [{"input_ids": [1, 2], "labels": [3, 4]}]
    output = trainer.predict(rows, num_beams=2)
    assert_equal(output[:2], ([[2, 4, 0]], [[3, 4, 0]]))
    trainer.compute_metrics = lambda prediction: {"width": prediction.predictions.shape[1]}
    metrics = trainer.evaluate({"a": rows}, max_length=5)
    assert (metrics["eval_a_width"], metrics["eval_a_loss"]) == (5, output.metrics["test_loss"])


def test_the_nested_helpers():
    from paddletrainer.utils.helper import nested_concat, nested_detach, nested_numpify, nested_truncate

    joined = nested_concat((paddle.to_tensor([[1]]),), (paddle.to_tensor([[2, 3], [4, 5]]),))
    assert isinstance(joined[0], paddle.Tensor)
    assert_equal(nested_truncate(nested_numpify(nested_detach(joined)), 2), (np.array([[1, -100], [2, 3]]),))


def test_shards_of_a_stream_hold_each_row_once():
    from paddletrainer.trainer_utils import IterableDatasetShard

    shards = [IterableDatasetShard(Stream(range(7)), 2, num_processes=2, process_index=rank) for rank in range(2)]
    assert list(map(list, shards)) == [[0, 1, 4, 5], [2, 3, 6]]
    assert len(IterableDatasetShard(range(7), 2, num_processes=2, process_index=1)) == 3


def test_speed_metrics():
    metrics = paddletrainer.speed_metrics("test", time.time() - 1000, 4000, 2000, 8, model_flops_per_token=2**40)
    keys = "runtime samples_per_second steps_per_second tokens_per_second_per_device hardware_tflops_per_device"
    assert [metrics[f"test_{key}"] for key in keys.split()] == pytest.approx([1000, 4, 2, 32, 32], rel=1e-2)


def test_timers_for_a_scripts_own_use(caplog):
    timer, timers = paddletrainer.RuntimeTimer("a"), paddletrainer.Timers()
    timer.start("loading time")
    assert timer.log().startswith("[timelog] loading time: ")
    timers("idle")
    with timers("busy"):
        time.sleep(0.002)
    timers.log(["idle", "busy"])
    assert caplog.text.index("busy") < caplog.text.index("idle")
    assert timers("busy").elapsed() == 0
