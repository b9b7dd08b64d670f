"""The Trainer for preferences."""

from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddletrainer.arguments import TrainingArguments
from paddletrainer.backend.tensors import upload
from paddletrainer.callbacks.base import TrainerCallback
from paddletrainer.checkpoint.agreement import writing
from paddletrainer.data.loading.order import Batching
from paddletrainer.data.loading.update_batches import UpdateBatcher
from paddletrainer.data.tuning.rows import MappedRows
from paddletrainer.engine import UpdateBatch
from paddletrainer.recipes.dpo import DPO, DPOConfig
from paddletrainer.recipes.dpo.given_reference import check_same_tokens, load_reference
from paddletrainer.recipes.dpo.losses import PreferenceLoss
from paddletrainer.recipes.dpo.pairs import ScoredPairs, chosen_totals, pad_pairs, sample_slots
from paddletrainer.recipes.dpo.reference import ReferenceModel
from paddletrainer.recipes.scripting.flat_config import as_config
from paddletrainer.recipes.scripting.live_weights import current_fingerprint
from paddletrainer.recipes.scripting.tuning_trainer import TuningTrainer

_MODEL_INPUTS = ("input_ids", "position_ids", "attention_mask", "labels")


class DPOTrainer(TuningTrainer):
    """Trains a language model on pairs of chosen and rejected answers. `paddletrainer dpo` runs it.

    It takes the keywords of `SFTTrainer`, with a `DPOConfig`. The reference is `model` as it is now, with any adapter
    that it has, unless `ref_model` gives another model or its name. `compute_metrics` gets the summed log-probabilities
    of the policy as predictions and those of the reference as labels, both as [pairs, 2] with the chosen answer first.
    """

    recipe_class, config_class = DPO, DPOConfig
    _collate = staticmethod(pad_pairs)
    _tokenized_class = ScoredPairs

    def __init__(
        self, model: Any = None, ref_model: Any = None, args: Any = None, *others: Any, **keywords: Any
    ) -> None:
        if isinstance(ref_model, TrainingArguments) and args is None:
            ref_model, args = None, ref_model
        self.ref_model = self.ref_fingerprint = None
        if ref_model is not None and ref_model is not model:
            args = as_config(DPOConfig, args)  # It starts the layout, on which the reference is built.
            self.ref_model = load_reference(ref_model, args)
            self.ref_fingerprint = current_fingerprint(self.ref_model)
        self._is_scoring, self._dev_chosen_length = False, 1.0
        super().__init__(model, args, *others, **keywords)
        self.reference = ReferenceModel(self.model, self.recipe.start)
        if self.ref_model:
            check_same_tokens(self.ref_model, self.model)
        elif self._is_scripted and not self.recipe.loss.reference_free:
            self.reference.keep_weights(self)

    def compute_loss(
        self, model: paddle.nn.Layer, inputs: Any, return_outputs: bool = False, num_items_in_batch: None = None
    ) -> Any:
        scores = _scores(model, inputs)
        log_probs, lengths = scores[:2]
        with paddle.amp.auto_cast(enable=False):
            (reference,) = upload([np.asarray(inputs["reference"])[sample_slots(inputs)]])
            by_pair = (each.astype(log_probs.dtype).reshape([-1, 2]) for each in (log_probs, reference, lengths))
            loss = self.criterion(*by_pair, float(inputs.get("chosen_length", self._dev_chosen_length)))
            loss = self.model.with_balance_loss(loss, getattr(scores, "sample_balance_losses", None))
        return (loss, scores) if return_outputs else loss

    def prediction_step(
        self, model: paddle.nn.Layer, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, step: int = -1
    ) -> tuple[Any, Any, Any]:
        """Predict the pairs' log-probabilities. The reference's scores serve as the labels."""
        if prediction_loss_only:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys, step)
        slots, reference = sample_slots(inputs), np.asarray(inputs["reference"])
        with paddle.no_grad(), self.autocast_smart_context_manager():
            if self._is_scoring:
                table = np.zeros(slots.shape, np.float32)
                table[slots] = _scores(self.ref_model or model, self._prepare_inputs(inputs))[0].numpy()
                return None, paddle.to_tensor(table), None
            loss, scores = self.compute_loss(model, self._prepare_inputs(inputs), return_outputs=True)
        return loss, scores[0].reshape([-1, 2]), paddle.to_tensor(reference[slots].reshape(-1, 2))

    def score_samples(self, rows: Any) -> np.ndarray:
        """Return the samples' log-probabilities, laid out as the rows' `reference` is. `ReferenceModel` calls it."""
        # No callback and no hook of the user's may change these, as an average of the weights would.
        handler = self.callback_handler
        preprocess, callbacks = self.preprocess_logits_for_metrics, handler.callbacks
        self._is_scoring, self.preprocess_logits_for_metrics = True, None
        handler.callbacks = [each for each in callbacks if not _changes_evaluation(each)]
        try:
            output = self.evaluation_loop(self.get_test_dataloader(rows), "Prediction", prediction_loss_only=False)
        finally:
            self._is_scoring, self.preprocess_logits_for_metrics, handler.callbacks = False, preprocess, callbacks
        return np.asarray(output.predictions)

    def _criterion(self) -> PreferenceLoss:
        return PreferenceLoss(self.recipe.loss)

    def _dataset(self, rows: MappedRows) -> ScoredPairs:
        return ScoredPairs(rows, not self.recipe.loss.reference_free)

    def _for_evaluation(self, rows: Any, name: str, packs: bool = True) -> Any:
        pairs = super()._for_evaluation(rows, name, packs)
        self.reference.score_all(self, pairs)
        self._dev_chosen_length = self._mean_chosen_length(pairs)
        return pairs

    def _before_training(self, checkpoint: Path | None) -> None:
        if self._is_scripted:  # Only now is it known which run this is, and how many pairs it reads.
            self.reference.follow(checkpoint)
            self.reference.score(self)

    def _save(self, output_dir: str | None = None, *others: Any, **keywords: Any) -> None:
        super()._save(output_dir, *others, **keywords)
        folder = Path(output_dir or self.args.output_dir)
        if self.is_world_process_zero():
            with writing(folder):
                self.reference.save(folder)

    def _update_batcher(self) -> UpdateBatcher:
        return _PairBatcher(**vars(super()._update_batcher()))

    def _mean_chosen_length(self, dev: Any) -> float:
        batches = self.args.max_evaluate_steps if self.args.max_evaluate_steps > 0 else len(dev)
        evaluated = range(min(len(dev), batches * Batching.of(self.args, training=False).round_size))
        tokens, answers = sum((chosen_totals(dev[index]) for index in evaluated), np.zeros(2))
        return float(tokens / answers)


class _PairBatcher(UpdateBatcher):
    """Tells each micro-batch the mean length of the chosen answers in its whole update."""

    def count_more(self, held: list[Any]) -> list[float]:
        return [sum(chosen_totals(inputs)[0] for inputs in held)]

    def use_more(self, batch: UpdateBatch, totals: list[float]) -> None:
        for micro_batch in batch.batches:
            micro_batch.inputs = {**micro_batch.inputs, "chosen_length": totals[0] / batch.items}


def _changes_evaluation(callback: Any) -> bool:
    plain = TrainerCallback.while_evaluating
    return getattr(type(callback), "while_evaluating", plain) is not plain


def _scores(model: paddle.nn.Layer, inputs: Any) -> Any:
    return model(**{name: inputs[name] for name in _MODEL_INPUTS}, per_sample=True)
