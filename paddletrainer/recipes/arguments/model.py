"""The settings that name a model and change its config."""

from dataclasses import KW_ONLY, MISSING, dataclass

from paddletrainer.arguments import Settings, inert, setting

REVISION_HELP = "The model's branch, tag or commit on the hub. Unset, it is the one that an adapter names, or main."
CHOSEN_BY_DEVICE = "Fused kernels are chosen by the device."


@dataclass
class ModelArguments(Settings):
    """Model."""

    model_name_or_path: str = setting(MISSING, "A model's folder, or its name on the Hugging Face hub.")
    tokenizer_name_or_path: str | None = setting(None, "A tokenizer's folder or hub name. Unset, the model's.")
    fuse_attention_qkv: bool | None = inert(None, "Weights are always saved unfused.")
    fuse_attention_ffn: bool | None = inert(None, "Weights are always saved unfused.")
    _: KW_ONLY  # so that the fields of subclasses keep their positions
    revision: str | None = setting(None, REVISION_HELP)
    router_aux_loss_coef: float | None = setting(
        None, "The weight of the experts' balance loss, or 0 for none. Unset, the model's config decides.", at_least=0
    )
    router_aux_loss_per_layer: bool | None = setting(
        None, "Make the balance loss for each layer alone. Unset, the config decides, or it joins all layers."
    )
    router_bias_update_rate: float | None = setting(
        None, "How far each update moves the routers' correction biases. Unset, the config's rate or 0.", at_least=0
    )
    new_tokens: list[str] | None = setting(None, "Tokens to add to the tokenizer. Their embeddings are trained.")
    additional_special_tokens: list[str] | None = setting(None, "The same for special tokens, which decoding may skip.")
    new_special_tokens_path: str | None = setting(None, "A text file with one such special token on each line.")


@dataclass
class TrainedModelArguments(ModelArguments):
    """Model."""

    continue_training: bool = setting(True, "Load the model's weights. If false, start from random ones.")
    hidden_dropout_prob: float | None = setting(
        None, "Replaces the model's dropout on embeddings and residuals.", at_least=0, below=1
    )
    attention_probs_dropout_prob: float | None = setting(
        None, "Replaces the model's dropout on attention weights.", at_least=0, below=1
    )
    use_fast_layer_norm: bool = inert(False, CHOSEN_BY_DEVICE)
