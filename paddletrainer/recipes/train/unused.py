"""The keys of PaddleFormers that do nothing in some stage, or in all. Where a recipe has a key, the recipe's counts."""

import copy
import functools
from dataclasses import dataclass, make_dataclass
from operator import not_
from typing import Any

from paddletrainer.arguments import Settings, inert, memory_saver, refused
from paddletrainer.arguments.fields import Support, describe
from paddletrainer.arguments.names import own_name
from paddletrainer.recipes.arguments.model import CHOSEN_BY_DEVICE

MERGES_INTO_ORIGINAL = "An export merges an adapter into the original weights. Remove it."
_FOR_DPO = "For the stage DPO."
_FOR_TOKEN_FILES = "For the stage PT on token files."
_FOR_ROWS = "For a stage that reads rows, and not token files."
_FOR_GENERATION = "For eval_with_do_generation."
_FOR_MTP = "For multi-token prediction, which is not trained."
_FOR_OWN_PRETRAINING = "For PaddleFormers' own pretraining of ERNIE and DeepSeek."
_FOR_CHAT = "For PaddleFormers' chat server."
_FOR_VISION = "For vision models."
_FUSED_LOSS = "The loss never holds all logits at once."
_DISPATCH = "How tokens reach their experts follows from the layout."
_BY_AMP = "fp16_opt_level decides what is computed in 16 bits."
_STAGES = "The layers are divided evenly among a pipeline's stages."
_COUNTED = "The steps of a run are counted, and not estimated."


def _not_in_stage(default: Any) -> Any:
    return refused(default, "Some stages have it.", cure="It is not built for this stage. Remove it.")


def _of_the_model(default: Any) -> Any:
    cure = "The model's config.json says how it is built. Remove the key, and edit that file."
    return refused(default, "Changes the model.", cure=cure, when=lambda value: value != default)


@dataclass(kw_only=True)
class UnusedKeys:
    """Keys of PaddleFormers that are inert or refused."""

    # Keys that the recipe of another stage has
    max_prompt_len: int = inert(2048, _FOR_DPO)
    loss_type: str = inert("sigmoid", _FOR_DPO)
    beta: float = inert(0.1, _FOR_DPO)
    label_smoothing: float = inert(0.0, _FOR_DPO)
    simpo_gamma: float = inert(0.5, _FOR_DPO)
    dpop_lambda: float = inert(50, _FOR_DPO)
    pref_loss_ratio: float = inert(1.0, _FOR_DPO)
    sft_loss_ratio: float = inert(0.0, _FOR_DPO)
    reference_free: bool = inert(False, _FOR_DPO)
    ref_model_update_steps: int = inert(-1, _FOR_DPO)
    input_dir: str | None = inert(None, _FOR_TOKEN_FILES)
    split: str | None = inert(None, _FOR_TOKEN_FILES)
    data_impl: str = inert("mmap", _FOR_TOKEN_FILES)
    share_folder: bool = inert(False, _FOR_TOKEN_FILES)
    skip_warmup: bool = inert(True, _FOR_TOKEN_FILES)
    chat_template: str | None = inert(None, _FOR_ROWS)
    dataset_type: str | None = inert(None, _FOR_ROWS)
    train_dataset_path: str | None = inert(None, _FOR_ROWS)
    train_dataset_type: str | None = inert(None, _FOR_ROWS)
    train_dataset_prob: str | None = inert(None, _FOR_ROWS)
    eval_dataset_path: str | None = inert(None, _FOR_ROWS)
    eval_dataset_type: str | None = inert(None, _FOR_ROWS)
    eval_dataset_prob: str | None = inert(None, _FOR_ROWS)
    mix_strategy: str | None = inert(None, _FOR_ROWS)
    num_samples_each_epoch: int = inert(6000000, _FOR_ROWS)
    random_shuffle: bool = inert(True, _FOR_ROWS)
    packing: bool = inert(False, _FOR_ROWS)
    greedy_intokens: bool = inert(True, _FOR_ROWS)
    binpacking: bool = inert(True, _FOR_ROWS)
    packing_interval: int = inert(1000, _FOR_ROWS)
    truncate_packing: bool = inert(True, _FOR_ROWS)
    padding_free: bool = inert(False, _FOR_ROWS)
    split_multi_turn: bool = inert(False, _FOR_ROWS)
    max_estimate_samples: int = inert(100000, _FOR_ROWS)
    dataset_text_field: str = inert("text", _FOR_ROWS)
    dataset_num_proc: int | None = inert(None, _FOR_ROWS)
    dataset_batch_size: int = inert(1000, _FOR_ROWS)
    dataset_kwargs: Any = inert(None, _FOR_ROWS)
    truncation_strategy: str | None = inert(None, "For the stage SFT. PT goes on with a long text in the next row.")
    max_new_tokens: int = inert(1024, _FOR_GENERATION)
    top_p: float = inert(0.7, _FOR_GENERATION)
    use_fast_layer_norm: bool = inert(False, CHOSEN_BY_DEVICE)
    enable_linear_fused_grad_add: bool = inert(False, CHOSEN_BY_DEVICE)
    neftune_noise_alpha: float = inert(5.0, "For neftune.")
    neftune: bool = refused(False, "Adds noise to the embeddings.", cure="It is not built. Remove it.")
    eval_with_do_generation: bool = _not_in_stage(False)
    decay_steps: int | None = _not_in_stage(None)
    hidden_dropout_prob: float = _not_in_stage(0.0)
    attention_probs_dropout_prob: float = _not_in_stage(0.0)
    continue_training: bool = refused(
        True, "If false, start from random weights.", cure="DPO needs a trained model. Remove it.", when=not_
    )

    # What would change results, and is not built
    use_fp8: bool = refused(False, "Trains in FP8.", cure="Remove it, and train in bf16.")
    fp8: str | None = refused(None, "Trains in FP8.", cure="Remove it, and train in bf16.")
    using_fake_gate: bool = refused(
        False, "Replaces the router, for benchmarks.", cure="The model's own router always runs. Remove it."
    )
    moe_router_force_load_balancing: bool = refused(
        False, "Replaces the router, for benchmarks.", cure="The model's own router always runs. Remove it."
    )
    moe_use_hard_gate: bool = refused(
        False, "Replaces the router, for benchmarks.", cure="The model's own router always runs. Remove it."
    )
    moe_expert_capacity_factor: float = refused(
        0.0, "Drops the tokens that exceed an expert's capacity.", cure="No token is ever dropped. Remove it."
    )
    router_z_loss_coef: float | None = refused(
        None, "A further loss on the routers.", cure="Only router_aux_loss_coef is built. Remove it."
    )
    moe_orthogonal_loss_lambda: float = refused(
        0.0, "A further loss on the routers.", cure="Only router_aux_loss_coef is built. Remove it."
    )
    use_ortho_loss_callback: bool = refused(
        False, "A further loss on the routers.", cure="Only router_aux_loss_coef is built. Remove it."
    )
    moe_router_load_balancing_type: str | None = refused(
        None, "The form of the balance loss.", cure="Remove it. router_aux_loss_per_layer chooses the form."
    )
    moe_dropout_prob: float = refused(0.0, "Dropout in the experts.", cure="It is not built. Remove it.")
    moe_gate_lr_ratio: float | None = refused(
        None, "Scales the routers' learning rate.", cure="It is not built. Remove it.", when=lambda ratio: ratio != 1
    )
    use_global_causal_attn: bool = refused(
        False, "Lets packed examples attend to each other.", cure="An example sees only itself. Remove it."
    )
    encode_one_turn: bool = refused(
        True,
        "If false, encode a conversation as one text.",
        cure="Each reply is trained in the context that it has at inference. Remove it.",
        when=not_,
    )
    normalize_logps: bool = refused(
        False,
        "A variant of the preference loss.",
        cure="It is not built. Remove it. The loss_type simpo divides by the length.",
    )
    ignore_eos_token: bool = refused(False, "A variant of the preference loss.", cure="It is not built. Remove it.")
    offset_alpha: float = refused(0.0, "A variant of the preference loss.", cure="It is not built. Remove it.")
    freeze_config: str = refused(
        "",
        "The parts of a vision model to freeze.",
        cure="Only the language model is ever trained. Remove it.",
        when=lambda parts: "llm" in parts,
    )
    lr_scheduler: str | None = refused(
        None, "The schedule of ERNIE's pretraining.", cure="Set lr_scheduler_type in its place."
    )
    decay_function: str | None = refused(
        None, "The schedule of ERNIE's pretraining.", cure="Set lr_scheduler_type in its place."
    )
    custom_register_path: str | None = refused(
        None, "Python code with further templates.", cure="No such code is run. Give a .jinja file as chat_template."
    )
    make_offline_data: bool = refused(
        False, "Only tokenizes the data.", cure="Every run caches its tokens, in data_cache. Remove it."
    )
    copy_custom_file_list: str = refused(
        "", "Further files to save with the model.", cure="Remove it, and copy them yourself."
    )
    merge_with_qdq_base_model: bool = refused(
        False, "Merges an adapter into quantized weights.", cure=MERGES_INTO_ORIGINAL
    )
    download_hub: str | None = refused(
        None,
        "The hub to download from.",
        cure="Download the model, and give its folder.",
        when=lambda hub: hub != "huggingface",
    )
    tokenizer: str | None = refused(None, "A vision model's tokenizer.", cure="Set tokenizer_name_or_path.")
    tokenizer_name: str | None = refused(None, "A vision model's tokenizer.", cure="Set tokenizer_name_or_path.")
    num_hidden_layers: int | None = _of_the_model(None)
    num_attention_heads: int | None = _of_the_model(None)
    num_key_value_heads: int | None = _of_the_model(None)
    num_experts_per_tok: int | None = _of_the_model(None)
    hidden_size: int | None = _of_the_model(None)
    intermediate_size: int | None = _of_the_model(None)
    n_routed_experts: int | None = _of_the_model(None)
    use_qk_norm: bool | None = _of_the_model(None)
    tie_word_embeddings: bool | None = _of_the_model(None)
    max_position_embeddings: int | None = _of_the_model(None)
    bos_token_id: int | None = _of_the_model(None)
    eos_token_id: int | None = _of_the_model(None)
    multi_latent_attention: bool = _of_the_model(False)
    no_rope_freq: bool = _of_the_model(False)
    position_embedding_type: str = _of_the_model("rope")
    gated_linear_unit: bool = _of_the_model(True)
    normalization: str = _of_the_model("RMSNorm")
    softmax_scale: float | None = _of_the_model(None)
    softmax_type: str = _of_the_model("vanilla")
    init_method: Any = _of_the_model(None)
    output_layer_init_method: Any = _of_the_model(None)
    embedding_init_method: Any = _of_the_model(None)
    embedding_init_method_std: float = _of_the_model(0.02)
    moe_gate: str | None = _of_the_model(None)
    moe_group_experts: bool = _of_the_model(False)
    moe_use_aux_free: bool | None = _of_the_model(None)
    ernie_model_config: Any = _of_the_model(None)

    # What tunes speed or memory
    moe_subbatch_token_num_before_dispatch: int | None = memory_saver(0, "Runs the experts on parts of a batch.")
    moe_subbatch_token_num_after_dispatch: int | None = memory_saver(0, "Runs the experts on parts of a batch.")
    attn_impl: str | None = inert(None, CHOSEN_BY_DEVICE)
    _attn_implementation: str | None = inert(None, CHOSEN_BY_DEVICE)
    use_attn_mask_startend_row_indices: bool = inert(True, CHOSEN_BY_DEVICE)
    use_mem_eff_attn: bool = inert(True, CHOSEN_BY_DEVICE)
    use_sparse_flash_attn: bool = inert(True, CHOSEN_BY_DEVICE)
    fuse_rms_norm: bool = inert(False, CHOSEN_BY_DEVICE)
    fuse_swiglu: bool = inert(False, CHOSEN_BY_DEVICE)
    fuse_softmax_mask: bool = inert(False, CHOSEN_BY_DEVICE)
    fuse_gate_detach_matmul: bool = inert(True, CHOSEN_BY_DEVICE)
    moe_use_fusion_node: bool = inert(True, CHOSEN_BY_DEVICE)
    moe_expert_fusion: bool = inert(False, CHOSEN_BY_DEVICE)
    moe_router_fusion: bool = inert(True, CHOSEN_BY_DEVICE)
    moe_deep_gemm: bool = inert(True, CHOSEN_BY_DEVICE)
    use_unified_moe: bool = inert(False, CHOSEN_BY_DEVICE)
    use_fused_head_and_loss_fn: bool = inert(False, _FUSED_LOSS)
    use_sparse_head_and_loss_fn: bool = inert(False, _FUSED_LOSS)
    use_filtered_label_loss: bool = inert(False, _FUSED_LOSS)
    loss_subbatch_sequence_length: int = inert(-1, _FUSED_LOSS)
    loss_subbatch_seqlen: int = inert(32768, _FUSED_LOSS)
    model_with_dpo_criterion: bool = inert(False, _FUSED_LOSS)
    moe_group: str = inert("dummy", _DISPATCH)
    moe_token_dispatcher_type: str = inert("deepep", _DISPATCH)
    moe_deepep_num_sms: Any = inert(None, _DISPATCH)
    moe_ep_barrier: bool = inert(True, _DISPATCH)
    moe_shared_expert_overlap: bool = inert(True, _DISPATCH)
    moe_with_send_router_loss: bool = inert(True, _DISPATCH)
    moe_token_drop_policy: str = inert("probs", "No token is ever dropped.")
    moe_pad_expert_input_to_capacity: bool = inert(False, "No token is ever dropped.")
    fp8_wgrad: bool = inert(True, "For FP8, which is not built.")
    moe_dequant_input: bool = inert(False, "For FP8, which is not built.")
    high_precision_rope: bool = inert(False, _BY_AMP)
    fp32_residual_connection: bool = inert(True, _BY_AMP)
    pp_seg_method: str | None = inert(None, _STAGES)
    num_empty_layers_add_in_head: int = inert(0, _STAGES)
    num_empty_layers_add_in_tail: int = inert(0, _STAGES)
    enable_mtp_magic_send: bool = inert(False, _FOR_MTP)
    mtp_attention_flexible: bool = inert(False, _FOR_MTP)
    use_recompute_mtp: bool = inert(False, _FOR_MTP)
    num_of_gpus: int = inert(-1, _COUNTED)
    estimation_output_file: str | None = inert(None, _COUNTED)
    dataset_output_dir: str | None = inert(None, "data_cache holds the tokenized data.")
    packed_idx_cache_dir: str | None = inert(None, "data_cache holds the tokenized data.")
    warmup_only_rank0: bool = inert(False, "Token files are read as their samples are needed.")
    experimental_dataflow: bool = inert(False, "There is one way to pass data through a model.")
    gc_interval: int = inert(0, "Python collects garbage by itself.")
    log_global_grad_norm: bool = inert(False, "The gradient norm is always logged.")
    internal_medicine_monitors: str = inert("", "Logs statistics of activations.")
    internal_medicine_monitor_interval: int = inert(1, "Logs statistics of activations.")
    buffer_size: int = inert(
        500, "greedy_intokens packs 500 examples at a time. PaddleFormers does not read it either."
    )
    save_safetensors: bool = inert(True, "Weights are always saved as safetensors.")
    copy_tokenizer: bool = inert(True, "An export always has the tokenizer.")

    # Keys of workflows that `train` does not run
    use_moe: bool = inert(False, _FOR_OWN_PRETRAINING)
    base_seq_length: Any = inert(None, _FOR_OWN_PRETRAINING)
    num_consecutive: int = inert(1, _FOR_OWN_PRETRAINING)
    shuffle_consecutive: bool = inert(False, _FOR_OWN_PRETRAINING)
    same_data: bool | None = inert(None, _FOR_OWN_PRETRAINING)
    data_load_process_num: Any = inert(None, _FOR_OWN_PRETRAINING)
    use_train_part_sharding: bool = inert(False, _FOR_OWN_PRETRAINING)
    skip_load_data_seq_cache: bool = inert(False, _FOR_OWN_PRETRAINING)
    use_sp_callback: bool = inert(False, _FOR_OWN_PRETRAINING)
    enable_timer: bool = inert(False, _FOR_OWN_PRETRAINING)
    enable_optimizer_timer: bool = inert(False, _FOR_OWN_PRETRAINING)
    enable_global_training_logs: bool = inert(False, _FOR_OWN_PRETRAINING)
    global_logging_interval: int = inert(1, _FOR_OWN_PRETRAINING)
    min_tokens: int = inert(0, _FOR_CHAT)
    temperature: float = inert(0.95, _FOR_CHAT)
    frequency_penalty: float = inert(0.0, _FOR_CHAT)
    presence_penalty: float = inert(0.0, _FOR_CHAT)
    repetition_penalty: float = inert(1.0, _FOR_CHAT)
    stream: bool = inert(True, _FOR_CHAT)
    stream_options: Any = inert(None, _FOR_CHAT)
    enable_thinking: bool | None = inert(None, f"{_FOR_CHAT} A template that ends in _nothink trains no reasoning.")
    vision_config: Any = inert(None, _FOR_VISION)
    rope_3d: bool = inert(True, _FOR_VISION)
    processor_use_fast: bool | None = inert(None, _FOR_VISION)
    moe_multimodal_dispatch_use_allgather: str | None = inert(None, _FOR_VISION)
    pp_need_data: bool = inert(False, _FOR_VISION)
    pp_need_data_degree: int = inert(0, _FOR_VISION)
    balanced_image_preprocess: bool = inert(False, _FOR_VISION)
    factor: int = inert(20, _FOR_VISION)
    load_args_from_api: bool = inert(False, _FOR_VISION)
    image_token_len: int = inert(64, _FOR_VISION)
    image_dtype: str = inert("uint8", _FOR_VISION)
    render_timestamp: bool = inert(False, _FOR_VISION)
    sft_shift_by_one: bool = inert(False, _FOR_VISION)
    corpus_name: str | None = inert(None, _FOR_VISION)
    im_prefix_length: int = inert(64, _FOR_VISION)
    use_pic_id: bool = inert(True, _FOR_VISION)
    prompt_dir: str = inert("./", _FOR_VISION)
    serialize_output: bool = inert(True, _FOR_VISION)
    one_sample_in_one_seq: bool = inert(False, _FOR_VISION)
    variable_resolution: bool = inert(False, _FOR_VISION)
    spatial_conv_size: int = inert(2, _FOR_VISION)
    adaptive_max_imgtoken_option: str | None = inert(None, _FOR_VISION)
    adaptive_max_imgtoken_rate: str | None = inert(None, _FOR_VISION)
    max_pixels: int | None = inert(None, _FOR_VISION)
    min_pixels: int | None = inert(None, _FOR_VISION)
    video_max_pixels: int | None = inert(None, _FOR_VISION)
    video_min_pixels: int | None = inert(None, _FOR_VISION)
    drop_untrainble_sample: bool = inert(False, _FOR_VISION)
    video_fps: int = inert(2, _FOR_VISION)
    video_min_frames: int = inert(16, _FOR_VISION)
    video_max_frames: int = inert(480, _FOR_VISION)
    video_target_frames: int = inert(-1, _FOR_VISION)
    video_frames_sample: str = inert("middle", _FOR_VISION)


@functools.cache
def unused_beside(groups: tuple[type, ...]) -> type:
    """Return a dataclass of the `UnusedKeys` that `groups` lack, or only ignore where PaddleFormers acts on them."""
    known = {name: field.support for group in groups for name, field in describe(group).items()}
    kept = [
        (name, field.annotation, copy.copy(field.source))
        for name, field in describe(UnusedKeys).items()
        if not own_name(name, known) or (known.get(name) is Support.INERT and field.support is Support.REFUSED)
    ]
    return make_dataclass("UnusedKeys", kept, bases=(Settings,), namespace={"__doc__": UnusedKeys.__doc__})
