"""The fields whose value is a list of words, and what each word does here."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

from paddletrainer.arguments.enums import ShardingOption
from paddletrainer.arguments.fields import Support
from paddletrainer.arguments.misspellings import key_suggestion
from paddletrainer.arguments.values import Expected, choose, convert, named_choices, words

# The package that each built-in name of `report_to` needs.
TRACKER_PACKAGES = {"tensorboard": "tensorboardX"} | {name: name for name in ("visualdl", "wandb", "mlflow", "swanlab")}


def _table(*, implemented: str = "", memory_savers: str = "", inert: str) -> dict[str, Support]:
    groups = {Support.IMPLEMENTED: implemented, Support.MEMORY_SAVER: memory_savers, Support.INERT: inert}
    return {word: support for support, text in groups.items() for word in text.split()}


OPTION_WORDS = {
    "data_parallel_config": _table(inert="enable_allreduce_avg_in_gradinent_scale gradient_sync_after_accumulate"),
    "sequence_parallel_config": _table(inert="enable_allreduce_avg_in_gradinent_scale"),
    "tensor_parallel_config": _table(
        inert="""enable_mp_async_allreduce enable_mp_skip_c_identity enable_mp_fused_linear_param_grad_add
        enable_sp_async_reduce_scatter enable_delay_scale_loss sync_param sync_grad sync_moment
        replace_with_c_embedding replace_with_parallel_cross_entropy"""
    ),
    "pipeline_parallel_config": _table(
        implemented="enable_release_grads enable_timer",
        memory_savers="enable_offload_queue best_unbalanced_scheduler",
        inert="""disable_p2p_cache_shape disable_partial_send_recv enable_delay_scale_loss enable_dp_comm_overlap
        enable_sharding_comm_overlap enable_clear_every_step_cache enable_overlap_p2p_comm disable_batch_p2p_comm
        use_dualpipev forward_backward_overlap_scheduler enable_send_recv_overlap enable_split_backward
        auto_parallel_sync_shared_params""",
    ),
    "sharding_parallel_config": _table(
        implemented="enable_release_grads",
        inert="""enable_stage1_tensor_fusion enable_stage1_overlap enable_stage2_overlap split_param
        disable_stage1_reduce_avg enable_stage1_broadcast_overlap enable_stage1_allgather_overlap
        enable_fuse_optimizer_states enable_tensor_fusion enable_overlap""",
    ),
    "unified_checkpoint_config": _table(
        implemented="async_save",
        inert="""skip_save_model_weight master_weight_compatible remove_master_weight ignore_merge_optimizer
        enable_all_options""",
    ),
}

_RECOMPUTED_PARTS = ("attention_column_ln", "attention_row_ln", "mlp_column_ln", "mlp_row_ln", "flash_attn")


def is_installed(package: str) -> bool:
    """Return whether a package is installed. A plain folder of that name, as wandb creates, does not count."""
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def option_words(field: str) -> Callable[[Any], str]:
    """Return the reader of one of the fields in `OPTION_WORDS`."""
    known = OPTION_WORDS[field]
    meanings = {word: word if support is Support.IMPLEMENTED else None for word, support in known.items()}

    def read(value: Any) -> str:
        for word in words(value):
            if word not in known:
                offer = key_suggestion(word, meanings) or f" They are: {', '.join(known)}."
                raise Expected(f"made of that field's option words, which {word[:100]} is not.{offer}")
        return " ".join(words(value))

    return read


def read_sharding(value: Any) -> list[ShardingOption]:
    named = words(str(value) if isinstance(value, bool) else value)
    if len(named) == 1 and named[0].lower() in ("true", "false"):
        named = ["stage1"] if named[0].lower() == "true" else []
    options = [choose(word, named_choices(ShardingOption)) for word in named]
    if options and len(set(options) - {ShardingOption.OFFLOAD}) != 1:
        raise Expected("exactly one of stage1, stage2 and stage3, with or without offload")
    return options


def read_trackers(value: Any) -> list[str]:
    """Read tracker names. Any name is accepted, because a script may register its own tracker after parsing."""
    return [word.lower() if word.lower() in ("all", "none", *TRACKER_PACKAGES) else word for word in words(value)]


def read_refined_recompute(value: Any) -> dict[str, int]:
    pairs = value.items() if isinstance(value, Mapping) else [word.partition(":")[::2] for word in words(value)]
    try:
        return {choose(part, {name: name for name in _RECOMPUTED_PARTS}): convert(n, int) for part, n in pairs}
    except Expected:
        raise Expected(f"pairs such as flash_attn:-1, for the parts {', '.join(_RECOMPUTED_PARTS)}") from None
