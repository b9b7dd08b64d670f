"""The checked settings of a model, and the spec that they describe."""

from collections.abc import Mapping
from dataclasses import FrozenInstanceError, dataclass, field, replace
from typing import Any

from paddletrainer.errors import UserError
from paddletrainer.models.labels import CLASSIFIER, Labels, read_labels
from paddletrainer.models.settings import SettingsReader
from paddletrainer.models.specs.attention import AttentionSpec
from paddletrainer.models.specs.decoder import HeadSpec, LayerSpec, MLPSpec, ModelSpec, ScoreSpec
from paddletrainer.models.specs.experts import MixtureSpec
from paddletrainer.models.specs.parts import EmbeddingSpec, NormSpec
from paddletrainer.models.specs.rope import Rope

#: A model that also reads images keeps the settings of its text model under this key.
TEXT_SECTION = "text_config"


class _ExplainsFreezing(type):
    """Each frozen dataclass gets a new `__setattr__`, so only a metaclass can give the cure for all families."""

    def __setattr__(cls, name: str, method: Any) -> None:
        def assign(config: Any, key: str, value: Any) -> None:
            try:
                method(config, key, value)
            except FrozenInstanceError:
                raise FrozenInstanceError(f"A model's config cannot be edited in place. {_cure(key, value)}") from None

        super().__setattr__(name, assign if name == "__setattr__" else method)


def _cure(key: str, value: Any) -> str:
    if key == "use_cache":
        return "Training keeps no cache, and generation always does, so remove that line."
    if key.endswith("_token_id"):
        return f"Write model.config = model.config.replace({key}={value!r})."
    return f"Pass {key}={value!r} to from_pretrained."


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(metaclass=_ExplainsFreezing):
    """A checked `config.json`. To change a setting, use `replace`, or give it to `from_pretrained`."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    tie_word_embeddings: bool
    initializer_range: float
    norm_eps: float
    #: None means a learned table of positions.
    rope: Rope | None
    #: Whether the norms are LayerNorm, and not RMSNorm.
    layer_norm: bool = False
    #: One of "swiglu", "geglu" (whose gate has the tanh form of GELU), "gelu" or "gelu_tanh".
    activation: str = "swiglu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    #: Each head's query and key are normalised before they are rotated.
    qk_norm: bool = False
    #: The family keeps q, k and v as one tensor, so that an adapter covers the three together.
    joint_qkv: bool = False
    #: Each layer's sliding window: the tokens that a query sees, itself included. None or no entry means all.
    windows: tuple[int | None, ...] = ()
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    residual_dropout: float = 0.0

    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    #: The hub name or folder from which the config was read.
    name_or_path: str = field(default="", compare=False)
    #: The contents of `config.json` in Hugging Face's terms, and of `generation_config.json`.
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    generation: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    #: The branch, tag or commit of `name_or_path` on the hub, if the model is pinned.
    revision: str | None = field(default=None, compare=False)
    #: Whether the scale of each norm is 1 + weight.
    zero_centered_norms: bool = False
    #: If the folder stores weights in float8, the rows and columns of the blocks that share a scale.
    float8_block: tuple[int, int] | None = field(default=None, compare=False)
    #: A mixture of experts, and the indices of the layers in which it takes the place of the MLP.
    mixture: MixtureSpec | None = None
    mixture_layers: frozenset[int] = frozenset()
    #: The labels, if the model is a classifier. None means a language model.
    classifier: Labels | None = None

    @property
    def is_multimodal(self) -> bool:
        """Whether `config.json` describes a larger model, of which this is the text model."""
        return self.settings.get(TEXT_SECTION) is not None

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which the model stops generating. Those of `generation_config.json` replace `eos_token_id`."""
        ids = self.generation.get("eos_token_id", self.eos_token_id)
        return list(ids) if isinstance(ids, list) else [] if ids is None else [ids]

    @property
    def labels(self) -> Labels:
        """The labels of the classifier, or those that `as_classifier` would give to a language model."""
        return self.classifier or read_labels(SettingsReader(self.settings, "The model's config"))

    @property
    def num_labels(self) -> int:
        return self.labels.count

    @property
    def id2label(self) -> dict[int, str]:
        return dict(enumerate(self.labels.names))

    @property
    def label2id(self) -> dict[str, int]:
        return self.labels.settings()["label2id"]

    @property
    def problem_type(self) -> str | None:
        return self.labels.problem_type

    def as_classifier(self, **overrides: Any) -> "DecoderConfig":
        """Return the config of a classifier on the same backbone. `overrides` are settings such as `num_labels`."""
        return self.replace(**overrides | {"architectures": [CLASSIFIER]})

    def as_language_model(self) -> "DecoderConfig":
        """Return this config, and refuse that of a classifier."""
        if self.classifier:
            raise self.no_language_model_error()
        return self

    def no_language_model_error(self) -> UserError:
        return UserError(
            f"{self.name_or_path or 'The model'}, or the adapter on it, is a classifier or a reward model. It has "
            "no language model head, so it can neither generate nor be trained on text. Load it with "
            "AutoModelForSequenceClassification, or use the language model that it was made from."
        )

    def with_vocab_size(self, size: int) -> "DecoderConfig":
        return self if size == self.vocab_size else self.replace(vocab_size=size)

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def spec(self) -> ModelSpec:
        """Return the architecture. A family with other parts overrides this method or `layer_spec` in a subclass."""
        embeddings = {"embed_tokens": EmbeddingSpec(self.vocab_size, self.hidden_size)}
        if self.rope is None:
            embeddings["embed_positions"] = EmbeddingSpec(self.max_position_embeddings, self.hidden_size)
        layers = {index: self.layer_spec(index) for index in range(self.num_hidden_layers)}
        return ModelSpec(embeddings, layers, layers[0].norm, self.head_spec(), self.embedding_dropout)

    def head_spec(self) -> HeadSpec | ScoreSpec:
        if self.classifier:
            return ScoreSpec(self.classifier.count, self.hidden_size)
        return HeadSpec(self.vocab_size, self.hidden_size, self.tie_word_embeddings)

    def layer_spec(self, index: int) -> LayerSpec:
        norm = self.norm_spec(self.hidden_size)
        return LayerSpec(self.attention_spec(index), self.feed_forward_spec(index), norm, self.residual_dropout)

    def attention_spec(self, index: int) -> AttentionSpec:
        return AttentionSpec(
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            key_value_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rope=self.rope,
            sliding_window=self.window(index),
            qk_norm=self.norm_spec(self.head_dim, per_head=True) if self.qk_norm else None,
            qkv_bias=self.qkv_bias,
            output_bias=self.output_bias,
            joint_qkv=self.joint_qkv,
            dropout=self.attention_dropout,
        )

    def feed_forward_spec(self, index: int) -> MLPSpec | MixtureSpec:
        return self.mixture if self.mixture and index in self.mixture_layers else self.mlp_spec()

    def mlp_spec(self) -> MLPSpec:
        return MLPSpec(self.hidden_size, self.intermediate_size, self.activation, self.mlp_bias)

    def norm_spec(self, width: int, per_head: bool = False) -> NormSpec:
        return NormSpec(width, self.norm_eps, self.layer_norm, per_head, self.zero_centered_norms)

    def to_dict(self) -> dict[str, Any]:
        return dict(self.settings)

    def saved_settings(self, dtype: str) -> dict[str, Any]:
        """Return the `config.json` for a folder whose weights all have `dtype`, and so are not quantized."""

        def saved(settings: Mapping[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in settings.items() if key != "quantization_config"}
            dtypes = {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in kept else {})
            return kept | dtypes | {"tie_word_embeddings": self.tie_word_embeddings}

        text = saved(self.settings.get(TEXT_SECTION) or self.settings)
        if not self.joint_qkv:  # The default of transformers may exceed a small model's heads.
            text["num_key_value_heads"] = self.num_key_value_heads
        return saved(self.settings) | {TEXT_SECTION: text} if self.is_multimodal else text

    def replace(self, **overrides: Any) -> "DecoderConfig":
        """Return a copy with some settings of `config.json` changed. All settings are checked again."""
        from paddletrainer.models import families  # The families import this module.

        config = families.read_config(self.settings, overrides, self.name_or_path, self.generation)
        return replace(config, revision=self.revision)
