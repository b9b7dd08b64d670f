"""The settings that Hugging Face and PaddleNLP write into the config of every family."""

from typing import Any

from paddletrainer.models.settings import Settings

__all__ = ["read_shared_settings", "without_paddlenlp_keys"]

# Labels, bookkeeping, and defaults for generation and for outputs.
_NO_BEARING = """
    architectures attn_implementation bad_words_ids begin_suppress_tokens chunk_size_feed_forward classifier_dropout
    decoder_start_token_id diversity_penalty do_sample dtype early_stopping encoder_no_repeat_ngram_size
    exponential_decay_length_penalty finetuning_task forced_bos_token_id forced_eos_token_id gradient_checkpointing
    id2label is_decoder label2id length_penalty max_length max_sequence_length min_length model_type name_or_path
    no_repeat_ngram_size num_beam_groups num_beams num_choices num_labels num_return_sequences output_attentions
    output_hidden_states output_past output_scores prefix problem_type remove_invalid_values repetition_penalty
    return_dict return_dict_in_generate sep_token_id suppress_tokens task_specific_params temperature tf_legacy_loss
    tokenizer_class top_k top_p torch_dtype torchscript transformers.js_config typical_p unsloth_fixed use_bfloat16
    use_cache
""".split()  # noqa: SIM905
_MUST_BE_OFF = ("add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder")

# PaddleNLP keeps its kernels and its layout in the model's config. Here they follow the device and the arguments.
_PADDLENLP_ONLY = """
    context_parallel_degree dpo_config fuse_attention_ffn fuse_attention_qkv fuse_sequence_parallel_allreduce
    immediate_clear_past_key_value init_class long_sequence_init_args long_sequence_strategy_name
    long_sequence_strategy_type no_recompute_layers offload_recompute_inputs paddlenlp_version pipeline_parallel_degree
    pp_recompute_interval recompute recompute_granularity recompute_use_reentrant refined_recompute
    sep_parallel_degree seq_length sequence_parallel tensor_parallel_degree tensor_parallel_output
    tensor_parallel_rank use_dualpipev use_fast_layer_norm use_flash_attention use_flash_attention_for_generation
    use_fused_dropout_add use_fused_linear use_fused_linear_cross_entropy use_fused_rms_norm use_fused_rope
    use_last_token_for_generation use_recompute virtual_pp_degree
""".split()  # noqa: SIM905
_PADDLENLP_FIXED = {
    "alibi": False,
    "use_long_sequence_strategies": False,
    "rope_scaling_type": None,
    "rope_scaling_factor": 1.0,
}


def without_paddlenlp_keys(settings: Settings) -> dict[str, Any]:
    for key, value in _PADDLENLP_FIXED.items():
        settings.choice(key, value)
    dropped = {*_PADDLENLP_ONLY, *_PADDLENLP_FIXED}
    return {key: value for key, value in settings.values.items() if key not in dropped}


def read_shared_settings(settings: Settings) -> dict[str, Any]:
    """Check the settings that all families have, and return the special token ids."""
    settings.pass_over(_NO_BEARING)
    for key in _MUST_BE_OFF:
        settings.choice(key, False)
    settings.choice("pruned_heads", {})
    if settings.get("quantization_config", None):
        raise settings.error("quantization_config", "Quantized models are not implemented. Use the plain weights.")
    if settings.get("auto_map", None):
        raise settings.error("auto_map", "A model's own code is never run. If the built-in family serves, remove it.")
    return {key: _token_ids(settings, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}


def _token_ids(settings: Settings, key: str) -> Any:
    value = settings.get(key, None)
    ids = value if isinstance(value, list) and key == "eos_token_id" else [value]
    if value is not None and any(type(token) is not int for token in ids):
        raise settings.error(key, "It must be a token's id.")
    return value
