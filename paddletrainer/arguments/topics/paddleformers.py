"""The fields that PaddleFormers has added to `TrainingArguments`.

Scripts were written before these were here, and some have fields or flags of the same names. Theirs win.
"""

from dataclasses import dataclass
from typing import Any

from paddletrainer.arguments.fields import gives_way, inert, memory_saver, refused, setting

_ONE_FORMAT = "Every checkpoint is sharded safetensors, and loads on any layout."
_FORMATS = ("flex_checkpoint", "unified_checkpoint", "sharding_io")
_BY_FILES = "The files of a model say which layout they have."
_EXPORT = "Any checkpoint becomes a Hugging Face folder with `paddletrainer export`."
_OVERLAP = "How communication overlaps computation."
_TRANSPORT = "How pipeline stages send their activations."
_FUSION = "How tensors are joined for communication."
_IN_STEP = "The copies of a parameter get the same gradient, so they never drift apart."
_SCALING = "Losses are weighted as loss_weighting says, wherever the division is made."
_FOR_AUTO = "For automatic parallel."
_FOR_MTP = "For multi-token prediction, which is not trained."
_RELEASE = "The same as release_grads."


def _muon(default: Any) -> Any:
    return refused(default, "A variant of Muon.", cure="Muon has one form here. Remove the setting.")


@gives_way
@dataclass(kw_only=True)
class FormersTrainingArguments:
    """From PaddleFormers."""

    recompute_granularity: str | None = setting(None, "Switches recompute on. Your own model may read the value.")
    recompute_method: str | None = setting(None, "uniform or block, for your own model to read.")
    recompute_num_layers: int | None = setting(None, "The layers of recompute_method, for your own model to read.")
    reorder_pipeline_priority: bool = setting(False, "The same as hybrid_parallel_topo_order=sharding_first.")
    pp_release_grads: bool = setting(False, _RELEASE)
    sd_release_grads: bool = setting(False, _RELEASE)
    deterministic_mode: bool = setting(False, "The same as full_determinism.")
    timer: bool = setting(False, "The same as skip_profile_timer set to false.")
    num_nextn_predict_layers: int = setting(
        0, "The depth of multi-token prediction. Built-in models do not train it, and a recipe warns.", at_least=0
    )
    mtp_num_layers: int = setting(0, "Like num_nextn_predict_layers.", at_least=0)

    recompute_modules: Any = memory_saver(None, "Recomputes single parts of a layer. Use recompute_granularity.")
    use_lowprecision_moment: bool = refused(
        False, "Keeps AdamW's moments in 16 bits.", cure="Remove it, or save more memory with optim set to adamw_8bit."
    )
    offload_queue: bool = memory_saver(False, "Offloads a pipeline's activations. Use offload_recompute_inputs.")
    best_unbalanced_scheduler: bool = memory_saver(False, "Another order of an interleaved pipeline's passes.")

    freeze_training: bool = refused(False, "Runs without updates.", cure="Remove it, and set learning_rate to 0.")
    train_mtp_only: bool = refused(False, "Trains only multi-token prediction.", cure="It is not built. Remove it.")
    moe_router_bias_update_rate: float = refused(
        0.0,
        "Moves the routers' correction biases. `paddletrainer train` takes it.",
        cure="Set router_bias_update_rate, in a recipe or in the config of a built-in model.",
    )
    hybrid_parallel_expert_grad_scale: float | None = refused(
        None, "Scales the experts' gradients.", cure="They equal those of one process on every layout. Remove it."
    )
    resume_from_huggingface_ckpt: str | None = refused(
        None, "Resumes from a model folder.", cure="Load that folder as the model, or set resume_from_checkpoint."
    )
    aoa_config: dict[str, Any] | None = refused(
        None, "Renames a checkpoint's tensors.", cure="A checkpoint needs no mapping for another layout. Remove it."
    )
    sharded_model_from_ema: bool = refused(False, "Loads averaged weights.", cure="Use EMACallback in its place.")
    zcc_ema_loss_threshold: float | None = refused(None, "Zero-cost checkpoints.", cure="Use EMACallback in its place.")
    save_hf_steps: int = refused(
        -1, "Saves model folders at intervals.", cure=f"Set save_steps. {_EXPORT}", when=lambda steps: steps > 0
    )
    muon_exclude_patterns: list[str] | None = _muon(None)
    muon_qkv_update_mode: str | None = _muon(None)
    muon_ffn_split: bool = refused(
        True, "A variant of Muon.", cure="Gate and up are always apart. Remove it.", when=lambda splits: not splits
    )
    muon_extra_scale_factor: float = _muon(0.2)
    muon_momentum: float = _muon(0.95)
    muon_version: int = _muon(3)
    muon_ns_steps: int = _muon(5)
    muon_ns_coeff_type: str | None = _muon(None)
    muon_ns_coeffs: list[list[float]] | None = _muon(None)

    save_checkpoint_format: str | None = inert(None, _ONE_FORMAT, choices=_FORMATS)
    load_checkpoint_format: str | None = inert(None, _ONE_FORMAT, choices=_FORMATS)
    load_sharded_model_remap_parameter_name: bool = inert(False, _ONE_FORMAT)
    replicate_saved_into_local: bool = inert(False, _ONE_FORMAT)
    flex_ckpt_comm_method: str | None = inert(None, _ONE_FORMAT)
    optim_shard_num: int = inert(1, _ONE_FORMAT)
    load_via_cpu: bool = inert(True, "A checkpoint is read through host memory, a tensor at a time.")
    convert_from_hf: bool = inert(True, _BY_FILES)
    load_from_hf: bool = inert(False, _BY_FILES)
    save_to_hf: bool = inert(True, "Built-in models are always saved in Hugging Face's layout.")
    save_hf_total_limit: int | None = inert(None, _EXPORT)
    save_hf_memory_growth_threshold: int = inert(8, _EXPORT)
    save_last_step: bool = inert(False, "A recipe always saves the final model.")
    online_merge_ema: bool = inert(True, "For zero-cost checkpoints.")

    mtp_distillation_loss: bool = inert(False, _FOR_MTP)
    recompute_mtp_granularity: str | None = inert(None, _FOR_MTP)
    recompute_mtp_method: str | None = inert(None, _FOR_MTP)
    recompute_mtp_modules: Any = inert(None, _FOR_MTP)
    dsa_indexer_loss_coeff: float = inert(0.01, "For sparse attention, which no built-in model has.")
    use_cache: bool = inert(False, "Training keeps no cache of keys and values.")
    fa_version: int | None = inert(None, "Fused kernels are chosen by the device.")
    using_sonic_moe: bool = inert(False, "Fused kernels are chosen by the device.")
    offload_fp8_expert_master_weight: bool = inert(True, "For training in FP8, which is not built.")
    pre_alloc_memory: float = inert(0, "Memory is taken when it is needed.")
    sharding_offload_opt_buffersize_GB: int = inert(-1, "offload_optim offloads all of the optimizer's state.")
    prefetch_factor: int = inert(2, "How far the data workers read ahead.")
    profile: bool = inert(False, "Marks steps for Nsight Systems. For timings, set skip_profile_timer to false.")
    profile_step_start: int = inert(10, "For profile.")
    profile_step_end: int = inert(12, "For profile.")

    pp_delay_scale_loss: bool = inert(True, _SCALING)
    tp_delay_scale_loss: bool = inert(False, _SCALING)
    stage1_reduce_avg: bool = inert(True, _SCALING)
    tp_sync_param: bool = inert(False, _IN_STEP)
    tp_sync_moment: bool = inert(False, _IN_STEP)
    pp_sync_param: bool = inert(False, _IN_STEP)
    pp_sync_moment: bool = inert(False, _IN_STEP)
    sync_grad: bool = inert(False, _IN_STEP)
    split_param: bool = inert(True, "ZeRO always divides the parameters evenly.")
    use_dualpipev: bool = inert(False, "The pipeline schedule is 1F1B, interleaved if virtual_pp_degree is above 1.")
    split_backward: bool = inert(False, "How a pipeline orders the parts of a backward pass.")
    partial_send_recv: bool = inert(True, _TRANSPORT)
    batch_p2p_comm: bool = inert(True, _TRANSPORT)
    non_batch_p2p_comm: bool = inert(False, _TRANSPORT)
    p2p_cache_shape: bool = inert(True, _TRANSPORT)
    variable_seq_lengths: bool = inert(False, _TRANSPORT)
    clear_every_step_cache: bool = inert(False, _TRANSPORT)
    cp_balance_mode: str | None = inert(None, "How context parallel divides a row.")
    cp_comm_type: str | None = inert(None, "How context parallel exchanges keys and values.")
    nccl_comm_group_config: str | None = inert(None, "Tunes NCCL for each group.")
    overlap_p2p_comm: bool = inert(False, _OVERLAP)
    send_recv_overlap: bool = inert(False, _OVERLAP)
    forward_backward_overlap_scheduler: bool = inert(False, _OVERLAP)
    dp_comm_overlap: bool = inert(False, _OVERLAP)
    pp_sharding_comm_overlap: bool = inert(False, _OVERLAP)
    sd_sharding_comm_overlap: bool = inert(False, _OVERLAP)
    sd_shardingv1_comm_overlap: bool = inert(False, _OVERLAP)
    stage1_overlap: bool = inert(False, _OVERLAP)
    stage1_broadcast_overlap: bool = inert(False, _OVERLAP)
    stage1_allgather_overlap: bool = inert(False, _OVERLAP)
    stage2_overlap: bool = inert(False, _OVERLAP)
    tp_async_allreduce: bool = inert(False, _OVERLAP)
    mp_async_allreduce: bool = inert(False, _OVERLAP)
    mp_skip_c_identity: bool = inert(False, _OVERLAP)
    sp_async_reduce_scatter: bool = inert(False, _OVERLAP)
    mp_fused_linear_param_grad_add: bool = inert(False, "There is one way to accumulate gradients.")
    stage1_tensor_fusion: bool = inert(False, _FUSION)
    fuse_optimizer_states: bool = inert(False, _FUSION)
    sharding_comm_group_call_opt: bool = inert(False, _FUSION)
    overlap: bool = inert(False, _FOR_AUTO)
    tensor_fusion: bool = inert(False, _FOR_AUTO)
    use_intermediate_api: bool = inert(False, _FOR_AUTO)
    gradient_sync_after_accumulate: bool = inert(False, _FOR_AUTO)
    dp_allreduce_avg_in_gradinent_scale: bool = inert(False, _FOR_AUTO)
    sp_allreduce_avg_in_gradinent_scale: bool = inert(False, _FOR_AUTO)
    auto_parallel_sync_shared_params: bool = inert(False, _FOR_AUTO)
    replace_with_c_embedding: bool = inert(False, _FOR_AUTO)
    replace_with_parallel_cross_entropy: bool = inert(False, _FOR_AUTO)
