"""The training arguments that the recipes add to those of the Trainer."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

from paddletrainer.arguments import IntervalStrategy, TrainingArguments, inert, setting
from paddletrainer.arguments.findings import note
from paddletrainer.models.specs.recompute import GRANULARITIES, METHODS, RecomputePlan
from paddletrainer.monitoring.messages import notice, warn_once
from paddletrainer.recipes.arguments.model import CHOSEN_BY_DEVICE

_TRIAL_STEPS = 5
_LESS_IS_BETTER = ("ppl", "cut_answers")
_MTP_DEPTHS = ("num_nextn_predict_layers", "mtp_num_layers")
_NO_MTP = (
    "multi-token prediction is not trained. The loss is that of the next token alone, and the model's layers for it, "
    "if it has any, are saved unchanged."
)


@dataclass
class RecipeArguments(TrainingArguments):
    """Recipe."""

    benchmark: bool = setting(False, "Only train: evaluate nothing and save no model.")
    autotuner_benchmark: bool = setting(False, f"A benchmark of {_TRIAL_STEPS} steps, from random weights.")
    do_export: bool = inert(False, "The saved model needs no export.")
    recompute_granularity: str | None = setting(
        "full", "What recompute covers: the layer, its attention block, or the attention kernel.", choices=GRANULARITIES
    )
    no_recompute_layers: list[int] | None = setting(None, "The indices of layers that recompute leaves out.")
    pp_recompute_interval: int = inert(1, "recompute_num_layers sets how many layers are recomputed together.")
    recompute_use_reentrant: bool = inert(False, "There is one implementation of recompute.")
    offload_recompute_inputs: bool = setting(False, "Keep the inputs of recomputed layers in host memory.")
    tensor_parallel_output: bool | None = inert(None, "The loss always works on logits that are split by vocabulary.")
    use_flash_attention: bool = inert(False, CHOSEN_BY_DEVICE)
    use_fused_rms_norm: bool = inert(False, CHOSEN_BY_DEVICE)
    use_fused_rope: bool = inert(False, CHOSEN_BY_DEVICE)
    use_fused_linear: bool = inert(False, CHOSEN_BY_DEVICE)
    use_fused_dropout_add: bool = inert(False, CHOSEN_BY_DEVICE)
    use_fused_linear_cross_entropy: bool = inert(False, "The loss never holds all logits at once.")
    _: KW_ONLY  # so that the fields of subclasses keep their positions
    recompute_method: str | None = setting(
        None,
        "Switches recompute on: for all layers (uniform), or the first of each stage (block). none unsets it.",
        choices=(*METHODS, "none"),
    )
    recompute_num_layers: int = setting(
        1, "Layers in each recomputed unit (uniform), or recomputed layers in each pipeline stage (block).", at_least=1
    )

    def fill_in(self) -> None:
        self.recompute_method = None if self.recompute_method == "none" else self.recompute_method
        if self.recompute_method and self.recompute_granularity and not self.recompute:
            notice(f"recompute is switched on, because recompute_method is {self.recompute_method}.")
            self.recompute = True
        if self.autotuner_benchmark:
            self.benchmark, self.do_train, self.max_steps, self.logging_steps = True, True, _TRIAL_STEPS, 1
        if self.benchmark:
            self.do_eval = self.do_predict = self.load_best_model_at_end = False
            self.evaluation_strategy = self.save_strategy = IntervalStrategy.NO
        if (
            self.greater_is_better is None
            and (self.metric_for_best_model or "").removeprefix("eval_") in _LESS_IS_BETTER
        ):
            self.greater_is_better = False
        super().fill_in()
        if self.do_train and (name := next((name for name in _MTP_DEPTHS if getattr(self, name)), None)):
            note(warnings=[f"{name} is {getattr(self, name)}, but {_NO_MTP}"])
        if self.offload_recompute_inputs and (not self.recompute or self.recompute_granularity == "core_attn"):
            warn_once("offload_recompute_inputs has no effect without recompute of the granularity full or full_attn.")

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        if not (self.do_train or self.do_eval or self.do_predict):
            yield "There is nothing to do. Set do_train or do_eval to true."
        if self.recompute_num_layers != 1 and not self.recompute_method:
            yield (
                f"recompute_num_layers is {self.recompute_num_layers}, but recompute_method is not set. Set it to "
                "uniform for units of that many layers, or to block to recompute that many in each pipeline stage."
            )

    @property
    def recompute_plan(self) -> RecomputePlan:
        """What is recomputed if `recompute` is on."""
        granularity, method = self.recompute_granularity or "full", self.recompute_method or "uniform"
        skipped = self.no_recompute_layers or ()
        return RecomputePlan(granularity, method, self.recompute_num_layers, skipped, self.offload_recompute_inputs)

    @property
    def global_batch(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.dataset_world_size


@dataclass
class TuningArguments(RecipeArguments):
    """Recipe."""

    lazy: bool = setting(False, "Train in file order: the same as dataloader_shuffle set to false.")

    def fill_in(self) -> None:
        self.dataloader_shuffle = self.dataloader_shuffle and not self.lazy
        super().fill_in()
