"""The decoder with a language model head."""

from collections.abc import Mapping
from typing import Any

from paddletrainer.engine.loss_parts import report_loss_parts
from paddletrainer.errors import UserError
from paddletrainer.models import outputs, unpadding
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.decoder_model import DecoderModel
from paddletrainer.models.generation import generate
from paddletrainer.models.kernels.precision import cast, computing
from paddletrainer.models.label_shift import LabelShiftCheck
from paddletrainer.models.layers.head import Head, HeadOutput
from paddletrainer.models.specs.quantization import Quantization
from paddletrainer.models.stage_pass import StagePass, StageResult


class CausalLM(DecoderModel):
    """A decoder with a language model head. `AutoModelForCausalLM` builds it."""

    def __init__(self, config: DecoderConfig, dtype: Any = None, quantization: Quantization | None = None) -> None:
        super().__init__(config, dtype, quantization)
        #: Whether evaluation logs `eval_accuracy`, the share of labels that have the largest logit.
        self.report_accuracy = False
        self._label_shift = LabelShiftCheck()
        if self.model.spec.head:
            self.lm_head = Head(self.model)

    def forward(
        self,
        input_ids: Any,
        position_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        return_logits: bool = True,
        per_sample: bool = False,
        *,
        output_hidden_states: bool = False,
    ) -> Any:
        """Return `(logits,)`, or `(loss, logits)` if there are `labels`. The inputs are [rows, tokens].

        `attention_mask` is 0 at padding. A position of 0 starts a sample, which sees nothing before it. `labels` are
        already shifted: each is the token after its input, or negative. The loss is the mean over labelled tokens.
        Without `return_logits` the result is `(loss,)`. With `per_sample` it is each sample's summed log-probability
        and its number of labels. `output_hidden_states` adds `hidden_states` at the end: the input of each layer and
        the output of the last norm, each [rows, tokens, hidden_size] with zeros at padding. Without
        `labels` and `return_logits`, they are the only result.
        """
        self._refuse_stages("Use the Trainer's train, evaluate or predict, or the model's generate.")
        inputs = input_ids, position_ids, attention_mask, labels, return_logits, per_sample
        return self.run_stage(0, None, *inputs, output_hidden_states=output_hidden_states)

    def run_stage(
        self,
        stage: int,
        hidden: Any,
        input_ids: Any,
        position_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        return_logits: bool = True,
        per_sample: bool = False,
        *,
        output_hidden_states: bool = False,
    ) -> Any:
        """Run one pipeline stage. The last stage returns what `forward` does, and the others return hidden states."""
        if per_sample and labels is None:
            raise UserError("per_sample scores each sample's labels, but no labels were given.")
        loss_only = labels is not None and (per_sample or not return_logits)
        # Balancing counts the tokens after a sample's last label too, if a mask tells them from padding.
        is_balanced = self.config.mixture and self.config.mixture.router.is_balanced
        skips_tails = labels is not None and not (is_balanced and attention_mask is not None)
        labelled_only = loss_only and skips_tails and not output_hidden_states
        flat = self.flatten(input_ids, position_ids, attention_mask, labels, labelled_only=labelled_only)
        if has_loss := labels is not None:
            self._label_shift.look_at(flat.ids, flat.labels, flat.owners)
        with computing(self.dtype) as dtypes:
            result = StagePass(self, stage, flat, dtypes, has_loss, skips_tails).run(hidden, output_hidden_states)
            if stage < self.model.stage_count - 1:
                return result.hidden
            if result.hidden_states and not (has_loss or return_logits):
                return outputs.HiddenStates(tuple(result.hidden_states))
            if not has_loss:
                scored: Any = outputs.Logits(self.lm_head(result.hidden, flat, HeadOutput.LOGITS))
            else:
                scored = self._sample_scores(result, flat) if per_sample else self._loss(result, flat, return_logits)
        return outputs.with_hidden_states(scored, result.hidden_states)

    def generate(self, input_ids: Any, attention_mask: Any = None, **settings: Any) -> generate.Generated:
        """Continue each prompt. `settings` are those of `generation.Decoding`. Returns the new ids and their scores."""
        return generate.generate(self, input_ids, attention_mask, **settings)

    def loss_count(self, inputs: Any) -> int | None:
        """Count the labelled tokens. Return None for a batch that is made for a loss of the user's own."""
        if not isinstance(inputs, Mapping) or inputs.get("labels") is None:
            return None
        return unpadding.count_labels(inputs["labels"], inputs.get("attention_mask"))

    def training_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {**inputs, "return_logits": False}

    def _sample_scores(self, result: StageResult, tokens: unpadding.Tokens) -> Any:
        counts = tokens.on_device["label_counts"].clone()  # A view would keep the whole upload alive.
        log_probs = self.lm_head(result.hidden, tokens, HeadOutput.LOG_PROBS)
        if result.balance_losses is None:
            return outputs.SampleScores(log_probs, counts)
        return outputs.BalancedSampleScores(log_probs, counts, cast(result.balance_losses, log_probs.dtype))

    def _loss(self, result: StageResult, tokens: unpadding.Tokens, return_logits: bool) -> Any:
        hidden = result.hidden
        if self.report_accuracy and not self.training:
            report_loss_parts({"accuracy": self.lm_head(hidden, tokens, HeadOutput.ACCURACY)})
        loss = self.lm_head(hidden, tokens, HeadOutput.LOSS)
        if result.balance_losses is not None:
            loss = self.with_balance_loss(loss, result.balance_losses, tokens.on_device["label_counts"])
        if not return_logits:
            return outputs.Loss(loss)
        return outputs.LossAndLogits(loss, lambda: self.lm_head(hidden, tokens, HeadOutput.LOGITS))
