"""Which of the Trainer's methods a user has replaced, and what those replacements count on."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle

from paddletrainer.monitoring.messages import warn_once

# The Trainers of PaddleNLP and PaddleFormers call these, and ours does not.
_UNCALLED_HOOKS = {
    "Override training_step or compute_loss, or use a callback.": (
        "_inner_training_loop _check_loss_valid _enable_delay_scale_loss _get_item_from_loss _print_timer "
        "log_trained_tokens optimizer_step _split_batches_for_accumulation _get_inputs_list"
    ),
    "Override _save or _load_from_checkpoint, or give a callback a state_dict.": (
        "_load_optimizer_and_scheduler _load_rng_state _rotate_checkpoints _sorted_checkpoints _ordered_save "
        "_load_from_peft_checkpoint _load_best_model_from_peft_checkpoint _set_state_dict_in_model "
        "_filter_moe_no_sync_optimizer_params is_unified_checkpoint _load_scheduler _load_flex_checkpoint "
        "_save_flex_model_state _save_flex_optimizer_state prepare_resume_from_checkpoint copy_custom_files"
    ),
    "Override _wrap_model or create_optimizer.": (
        "_wrap_amp_model _decorate_exclude_layers _wrap_model_and_load_sharded_checkpoint _apply_to_optimizer "
        "_offload_optimizer _reload_optimizer _wrap_optimizer _wrap_distributed_optimizer"
    ),
    "Override _remove_unused_columns or get_train_dataloader.": (
        "_get_collator_with_removed_columns _set_signature_columns_if_needed _is_iterable_dataset_distributed"
    ),
}
_PIPELINE_HOOKS = {"Override compute_loss instead.": "training_pipeline_step prediction_pipeline_step"}


def overridden_methods(trainer: Any, base: type) -> frozenset[str]:
    """Return the methods of `base` that a subclass, or an assignment to the instance, has replaced."""
    return frozenset(
        name
        for name, method in vars(base).items()
        if callable(method) and (name in vars(trainer) or getattr(type(trainer), name) is not getattr(base, name))
    )


def takes(method: Callable[..., Any], keyword: str) -> bool:
    """Return whether an override has kept a parameter that PaddleNLP lets it leave out."""
    names, takes_any = _parameters(getattr(method, "__func__", method))
    return keyword in names or takes_any


@functools.lru_cache(maxsize=8)
def _parameters(function: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    parameters = inspect.signature(function).parameters
    return frozenset(parameters), any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def warn_of_uncalled_hooks(trainer: Any, base: type) -> None:
    hooks = _UNCALLED_HOOKS | (_PIPELINE_HOOKS if trainer.args.pipeline_parallel_degree > 1 else {})
    for cure, names in hooks.items():
        for name in names.split():
            if getattr(type(trainer), name, None) is not getattr(base, name, None):
                warn_once(f"{type(trainer).__name__} defines {name}, which this Trainer never calls. {cure}")


class LossSum:
    """The `tr_loss` of `_maybe_log_save_evaluate`, which is only kept up to date if an override reads it.

    As in PaddleNLP, `total` sums the losses of the updates, and whoever logs them sets it to zero.
    """

    def __init__(self, overridden: frozenset[str]) -> None:
        self.total, self._is_read = paddle.zeros([], "float32"), "_maybe_log_save_evaluate" in overridden

    def add(self, loss: float) -> None:
        if self._is_read:
            self.total.scale_(bias=loss)

    def reset(self) -> None:
        if self._is_read:
            self.total.zero_()
