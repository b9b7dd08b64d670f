"""The decoder with a head that scores whole samples: a classifier, a regressor or a reward model."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from paddletrainer.backend.nested import to_device
from paddletrainer.backend.tensors import upload
from paddletrainer.errors import UserError
from paddletrainer.models import outputs
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.decoder_model import DecoderModel
from paddletrainer.models.kernels.precision import cast, computing
from paddletrainer.models.specs.quantization import Quantization
from paddletrainer.models.stage_pass import StagePass
from paddletrainer.models.targets import SampleTargets, read_targets
from paddletrainer.models.unpadding import Tokens
from paddletrainer.models.weights import adapter_labels


class SequenceClassifier(DecoderModel):
    """A decoder that scores each sample by its last token. `AutoModelForSequenceClassification` builds it."""

    def __init__(self, config: DecoderConfig, dtype: Any = None, quantization: Quantization | None = None) -> None:
        super().__init__(config, dtype, quantization)
        if head := self.model.spec.head:
            self.score = self.model.build(head, "score")

    def forward(
        self,
        input_ids: Any,
        position_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        *,
        output_hidden_states: bool = False,
        per_sample: bool = False,
    ) -> Any:
        """Return `(logits,)`, or `(loss, logits)` if there are `labels`. The logits are [samples, num_labels].

        The inputs are [rows, tokens]. `attention_mask` is 0 at padding, on either side. A row is one sample, unless
        its positions start again at 0. `labels` has a class, or `num_labels` numbers, for each sample.
        With `per_sample`, a model with a balance loss adds that of each sample to the logits, for a loss of your own.
        `output_hidden_states` adds `hidden_states` at the end.
        """
        self._refuse_stages("Use the Trainer's train, evaluate or predict.")
        options = {"output_hidden_states": output_hidden_states, "per_sample": per_sample}
        return self.run_stage(0, None, input_ids, position_ids, attention_mask, labels, **options)

    def run_stage(
        self,
        stage: int,
        hidden: Any,
        input_ids: Any,
        position_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        *,
        output_hidden_states: bool = False,
        per_sample: bool = False,
    ) -> Any:
        """Run one pipeline stage. The last stage returns what `forward` does, and the others return hidden states."""
        if per_sample and labels is not None:
            raise UserError("per_sample leaves the loss to the caller, so it takes no labels. Remove one of them.")
        flat = self.flatten(input_ids, position_ids, attention_mask)
        targets = None if labels is None else self._targets(labels, flat.sample_count)
        flat = _with_pooling(flat, self.config.pad_token_id, targets)
        with computing(self.dtype) as dtypes:
            has_loss = per_sample or targets is not None
            result = StagePass(self, stage, flat, dtypes, has_loss, skips_tails=True).run(hidden, output_hidden_states)
            if stage < self.model.stage_count - 1:
                return result.hidden
            scored = self._outputs(self.score(result.hidden, flat), targets, result.balance_losses)
        return outputs.with_hidden_states(scored, result.hidden_states)

    def generate(self, *inputs: Any, **settings: Any) -> None:
        """Raise an error, because a classifier has no language model head."""
        raise self.config.no_language_model_error()

    def save_pretrained(
        self, save_dir: str | os.PathLike[str], state_dict: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Write a folder that transformers loads too. A model with an adapter writes only that and its head."""
        super().save_pretrained(save_dir, state_dict)
        if self.lora_config:
            adapter_labels.write(save_dir, self.config)

    def save_config(self, save_dir: str | os.PathLike[str]) -> None:
        super().save_config(save_dir)
        if self.lora_config:
            adapter_labels.write(save_dir, self.config)

    def loss_count(self, inputs: Any) -> int | None:
        """Count the labelled samples. Return None for a batch that is made for a loss of the user's own."""
        if isinstance(inputs, Mapping) and inputs.get("labels") is not None:
            with suppress(UserError):  # `forward` reports it, if it gets these labels.
                return int(read_targets(inputs["labels"], self.config.labels).is_counted.sum())
        return None

    def training_inputs(self, inputs: Any) -> Any:
        """Refuse a batch without labels, where the Trainer wants nothing but the model's own loss."""
        if isinstance(inputs, Mapping) and inputs.get("labels") is None:
            raise UserError(
                f'The batch has no labels, but only {", ".join(inputs)}. Give each row a number as its "label" or '
                '"labels". The default collator drops text, so map names to ids with config.label2id.'
            )
        return inputs

    def criterion_inputs(self, result: Any, labels: Any) -> tuple[Any, Any]:
        """Give a criterion the bare logits, as PaddleNLP's classifiers do, so that Paddle's own losses serve."""
        return result.logits if len(result) == 1 else result, to_device(labels)

    def tied_parameters(self) -> list[paddle.Tensor]:
        return []

    def _targets(self, labels: Any, samples: int) -> SampleTargets:
        targets = read_targets(labels, self.config.labels)
        if len(targets.values) != samples:
            raise UserError(
                f"The batch has {samples} samples, but labels for {len(targets.values)}. "
                "Give one for each sample, in their order. Each position of 0 starts a sample."
            )
        if self.config.problem_type is None:  # It is saved, so that other tools know how to read the logits.
            self.config = self.config.replace(problem_type=targets.problem_type)
        return targets

    def _outputs(
        self, logits: paddle.Tensor, targets: SampleTargets | None, balance_losses: paddle.Tensor | None
    ) -> Any:
        if targets is None:
            if balance_losses is None:
                return outputs.Logits(logits)
            return outputs.BalancedLogits(logits, cast(balance_losses, logits.dtype))
        weights = cast(upload([targets.is_counted.astype(np.float32)])[0], logits.dtype)
        loss = (targets.losses(logits) * weights).sum() / max(int(targets.is_counted.sum()), 1)
        return outputs.Classified(self.with_balance_loss(loss, balance_losses, weights), logits)


def _with_pooling(tokens: Tokens, pad_id: int | None, targets: SampleTargets | None) -> Tokens:
    """Choose the token that stands for each sample. As in transformers, it is the last that is not the pad token.

    These tokens of the counted samples get a label, so that the balancing of experts counts no others after them.
    """
    rows, width = tokens.shape
    if (empty := np.setdiff1d(np.arange(rows), tokens.places // max(width, 1))).size:
        raise UserError(f"Row {empty[0]} of the batch has no tokens, so it cannot be scored. Remove the empty texts.")
    pooled = np.searchsorted(tokens.owners, np.arange(tokens.sample_count))  # For a sample of nothing but pad tokens.
    candidates = np.flatnonzero(tokens.ids[: len(tokens.owners)] != pad_id)
    np.maximum.at(pooled, tokens.owners[candidates], candidates)
    marks = np.full(len(tokens.ids), -1)
    marks[pooled if targets is None else pooled[targets.is_counted]] = 0
    return replace(tokens, labels=marks, pooled=pooled)
