"""One pass through a pipeline stage of the backbone, and what travels beside its hidden states."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import paddle

from paddletrainer.engine.loss_parts import report_counts
from paddletrainer.models.kernels.precision import Dtypes, cast
from paddletrainer.models.layers.balance import BalanceRecord, RoutingRecord, counted_owners
from paddletrainer.models.layers.selection import padded
from paddletrainer.models.unpadding import Tokens
from paddletrainer.monitoring.messages import warn_once

if TYPE_CHECKING:
    from paddletrainer.models.decoder_model import DecoderModel


class StageResult(NamedTuple):
    #: What the next pipeline stage gets, or what the head reads. Only the last stage fills the other fields.
    hidden: Any
    balance_losses: paddle.Tensor | None = None
    hidden_states: list[paddle.Tensor] | None = None


@dataclass(frozen=True)
class StagePass:
    """With `skips_tails`, the balancing of experts does not count the tokens after a sample's last label."""

    model: "DecoderModel"
    stage: int
    tokens: Tokens
    dtypes: Dtypes
    has_loss: bool
    skips_tails: bool

    def run(self, hidden: Any, keeps_states: bool) -> StageResult:
        """With `keeps_states`, the inputs of all layers so far travel along with each stage's output."""
        if not keeps_states:
            return self._run_layers(hidden, None)
        hidden, *states = hidden if self.stage else (None,)
        hidden, balance_losses, _ = self._run_layers(hidden, states)
        if not self._is_last:
            # A backward pass must not start from a tensor that it also reaches from another.
            return StageResult((hidden, *(state.clone() for state in states)))
        states.append(cast(hidden, self.dtypes.stream))
        region = self.model.model.region
        return StageResult(hidden, balance_losses, [padded(state, self.tokens, region) for state in states])

    @property
    def _is_last(self) -> bool:
        return self.stage == self.model.model.stage_count - 1

    def _run_layers(self, hidden: Any, layer_inputs: list[paddle.Tensor] | None) -> StageResult:
        model, backbone, stage, tokens = self.model, self.model.model, self.stage, self.tokens
        if not model.config.mixture:
            return StageResult(backbone(stage, hidden, tokens, self.dtypes, layer_inputs=layer_inputs))
        router, earlier_sums = model.config.mixture.router, None
        owners, record = counted_owners(tokens, backbone.region, self.skips_tails), RoutingRecord()
        if self.has_loss and router.balance_loss_coef:
            layers = [f"model.layers.{index}.mlp" for index in sorted(model.config.mixture_layers)]
            record = BalanceRecord(router, owners, tokens.sample_count, layers, backbone.region)
            hidden, earlier_sums = hidden if stage else (None, None)
        hidden = backbone(stage, hidden, tokens, self.dtypes, routing=record, layer_inputs=layer_inputs)
        if model.training:
            report_counts(record.loads(owners < tokens.sample_count, router.outputs))
        if not isinstance(record, BalanceRecord):
            if router.balance_loss_coef and model.training and paddle.is_grad_enabled():
                warn_once(
                    "The model was called without labels, so it has no loss to which it could add its balance loss. "
                    "Give it the labels, or set router_aux_loss_coef to 0."
                )
            return StageResult(hidden)
        hidden, sums = record.join(hidden, earlier_sums)
        return StageResult(hidden, record.sample_losses(sums)) if self._is_last else StageResult((hidden, sums))
