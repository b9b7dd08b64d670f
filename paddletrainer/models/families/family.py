"""What a family's file provides, and the settings that Hugging Face and PaddleNLP write for every family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.settings import SettingsReader

# These do not affect results. They are labels, bookkeeping, and defaults for generation and for outputs.
_IGNORED = """
    architectures attn_implementation auto_map bad_words_ids begin_suppress_tokens cache_implementation
    chunk_size_feed_forward classifier_dropout decoder_start_token_id diversity_penalty do_sample dtype early_stopping
    encoder_no_repeat_ngram_size exponential_decay_length_penalty finetuning_task forced_bos_token_id
    forced_eos_token_id gradient_checkpointing id2label is_decoder label2id length_penalty max_length
    max_sequence_length min_length model_type name_or_path no_repeat_ngram_size num_beam_groups num_beams num_choices
    num_labels num_return_sequences output_attentions output_hidden_states output_past output_scores prefix problem_type
    remove_invalid_values repetition_penalty return_dict return_dict_in_generate sep_token_id suppress_tokens
    task_specific_params temperature tf_legacy_loss tokenizer_class top_k top_p torch_dtype torchscript
    transformers.js_config typical_p unsloth_fixed use_bfloat16 use_cache
""".split()  # noqa: SIM905
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

# PaddleNLP and PaddleFormers keep kernels and layouts in the config. Here those follow the device and the arguments.
PADDLENLP_ONLY = """
    context_parallel_degree dpo_config fuse_attention_ffn fuse_attention_qkv fuse_rms_norm
    fuse_sequence_parallel_allreduce immediate_clear_past_key_value init_class long_sequence_init_args
    long_sequence_strategy_name long_sequence_strategy_type no_recompute_layers offload_recompute_inputs
    paddlenlp_version perform_initialization pipeline_parallel_degree pp_recompute_interval recompute
    recompute_granularity recompute_use_reentrant refined_recompute sep_parallel_degree seq_length sequence_parallel
    source tensor_model_parallel_size tensor_parallel_degree tensor_parallel_output tensor_parallel_rank use_dualpipev
    use_fast_layer_norm use_flash_attention use_flash_attention_for_generation use_fused_dropout_add use_fused_linear
    use_fused_linear_cross_entropy use_fused_rms_norm use_fused_rope use_last_token_for_generation use_recompute
    use_single_model_implementation virtual_pp_degree
    context_parallel_size enable_auto_parallel expert_model_parallel_size is_lora pipeline_model_parallel_size
    recompute_method recompute_modules recompute_num_layers sep_parallel_size virtual_pipeline_model_parallel_size
""".split()  # noqa: SIM905
PADDLENLP_FIXED = {
    "alibi": False,
    "use_long_sequence_strategies": False,
    "rope_scaling_type": None,
    "rope_scaling_factor": 1.0,
}


@dataclass(frozen=True)
class Naming:
    """How a library's files name the decoder's tensors. The decoder's own names are those of Hugging Face's Llama."""

    #: This replaces the prefix "model.".
    prefix: str
    #: This maps the decoder's names for its layers to those of the library.
    words: Mapping[str, str] = field(default_factory=dict)
    #: Whether projections are stored as [out, in].
    transposed: bool = False
    #: Whether a `qkv_proj` holds all of q, then k, then v, and not one key-value head after the other.
    plain_qkv: bool = False

    def stored(self, name: str) -> str:
        parts = [self.words.get(part, part) for part in name.split(".")]
        path = ".".join(filter(None, parts))
        return self.prefix + path.removeprefix("model.") if path.startswith("model.") else path


@dataclass(frozen=True)
class Family:
    model_type: str
    #: The class that Hugging Face builds for it.
    architecture: str
    #: This checks the settings. The config that it returns gives the specs of the model.
    read: Callable[[SettingsReader], DecoderConfig]
    paddlenlp: Naming = field(default_factory=lambda: Naming("model."))
    hugging_face: Naming = field(default_factory=lambda: Naming("model.", transposed=True))
    #: Other names for settings, each with the keys that it sets.
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: PaddleNLP's own `model_type`, where it has one, and a function that translates such a config.
    dialects: Mapping[str, Callable[[SettingsReader], dict[str, Any]]] = field(default_factory=dict)
    #: The values that transformers gives to absent settings, where `read` has other defaults or none.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: The `model_type` of a model that also reads images, and has this family as its text model.
    multimodal: str | None = None


def read_shared_settings(settings: SettingsReader) -> dict[str, Any]:
    """Check the settings that all families have, and return the special token ids."""
    settings.ignore(_IGNORED)
    for key in ("add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder"):
        settings.choice(key, False)
    settings.choice("pruned_heads", {})
    return {key: _token_ids(settings, key) for key in TOKEN_IDS}


def read_float8_block(settings: SettingsReader) -> tuple[int, int] | None:
    """Read `quantization_config`. Only float8 with a scale for each block is known. It loads as plain weights."""
    section = settings.section("quantization_config")
    if not section.values:
        return None
    block = section.get("weight_block_size", None)
    is_block = isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    if section.get("quant_method", None) != "fp8" or not is_block:
        problem = "Quantized models are not implemented, except for block-scaled float8. Use the plain weights."
        raise settings.error("quantization_config", problem)
    return block[0], block[1]


def _token_ids(settings: SettingsReader, key: str) -> Any:
    value = settings.get(key, None)
    ids = value if isinstance(value, list) and key == "eos_token_id" else [value]
    if value is not None and any(type(token) is not int for token in ids):
        raise settings.error(key, "It must be a token's id.")
    return value
