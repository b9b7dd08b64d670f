"""A Trainer whose predictions are generated."""

from typing import Any

import paddle

from paddletrainer.errors import UserError
from paddletrainer.state import PredictionOutput
from paddletrainer.trainer import Trainer
from paddletrainer.training.evaluation import evaluate_each


class Seq2SeqTrainer(Trainer):
    """With `predict_with_generate`, the predictions are the ids from `model.generate`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._gen_kwargs = self._generation_settings({})

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval", **gen_kwargs: Any
    ) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, dict):
            return evaluate_each(self, dataset, ignore_keys, metric_key_prefix, **gen_kwargs)
        self._gen_kwargs = self._generation_settings(gen_kwargs)
        return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test", **gen_kwargs: Any
    ) -> PredictionOutput:
        self._gen_kwargs = self._generation_settings(gen_kwargs)
        return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    def prediction_step(
        self, model: paddle.nn.Layer, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, step: int = -1
    ) -> tuple[Any, Any, Any]:
        if prediction_loss_only or not getattr(self.args, "predict_with_generate", False):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        inputs = self._prepare_inputs(inputs)
        masks = {name: inputs[name] for name in ("attention_mask", "global_attention_mask") if name in inputs}
        source = inputs[getattr(self.model, "main_input_name", "input_ids")]
        with paddle.no_grad(), self.autocast_smart_context_manager():
            generated = self.model.generate(source, **(masks | self._gen_kwargs))
        if isinstance(generated, tuple):  # PaddleNLP's models add the scores
            generated = generated[0]
        loss, labels = None, inputs.get("labels")
        if labels is not None:
            loss = super().prediction_step(model, inputs, prediction_loss_only=True)[0]
        return loss, self._padded(generated), self._padded(labels)

    def _pad_tensors_to_max_len(self, tensor: paddle.Tensor, max_length: int) -> paddle.Tensor:
        sources = self.tokenizer, getattr(self.model, "config", None)
        candidates = (getattr(source, name, None) for source in sources for name in ("pad_token_id", "eos_token_id"))
        pad_id = next((candidate for candidate in candidates if candidate is not None), None)
        if pad_id is None:
            raise UserError("Generated ids need padding. Set pad_token_id on the tokenizer or in the model's config.")
        padding = paddle.full([tensor.shape[0], max_length - tensor.shape[1]], pad_id, tensor.dtype)
        return paddle.concat([tensor, padding], axis=1)

    def _padded(self, ids: paddle.Tensor | None) -> paddle.Tensor | None:
        length = self._gen_kwargs.get("max_length") or self._gen_kwargs.get("max_new_tokens", -1) + 1
        return self._pad_tensors_to_max_len(ids, length) if ids is not None and ids.shape[1] < length else ids

    def _generation_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in given.items() if value is not None}
        names = ["num_beams"] if "max_new_tokens" in given else ["max_length", "num_beams"]
        defaults = {name: getattr(self.args, f"generation_{name}", None) for name in names}
        return {name: value for name, value in defaults.items() if value is not None} | given
