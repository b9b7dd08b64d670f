"""What a model or a criterion may offer the Trainer. It needs none of this, and never has to derive from a class here.

This module imports nothing from the package, so that the engine and the checkpoints may use it too.
"""

import functools
from typing import Any, Protocol, TypeGuard, TypeVar

_Protocol = TypeVar("_Protocol")


class SupportsLossCount(Protocol):
    def loss_count(self, batch: Any, /) -> float | None:
        """Return the number of items that the batch's mean loss averages over, or None to let the Trainer count."""


class SupportsTrainingInputs(Protocol):
    def training_inputs(self, batch: Any, /) -> Any:
        """Return the batch to call the model with when only the loss will be read."""


class SupportsCriterionInputs(Protocol):
    def criterion_inputs(self, outputs: Any, labels: Any, /) -> tuple[Any, Any]:
        """Return the two arguments with which to call a criterion."""


class SupportsFlopCount(Protocol):
    def flops_per_token(self, length: int, /) -> float:
        """Return the operations of the forward and backward passes for one token of a sample of this length."""


class SupportsAfterUpdate(Protocol):
    def after_update(self, counts: list[Any], /) -> dict[str, float]:
        """Take what this rank gave to `report_counts` during an update that was made, and return figures to log.

        Every rank makes this call. Fillers, evaluation and the gradient sampler have no part in the counts.
        """


class SupportsHostInputs(Protocol):
    #: If this is true, batches stay in host memory and the model moves what it needs to the device.
    takes_host_inputs: bool


class SupportsRecompute(Protocol):
    #: Under `recompute`, this is set to true on every layer that has it. The layer does the recomputing.
    enable_recompute: bool


class SupportsIgnoredOutputs(Protocol):
    #: A model's `config` may name entries of a dict of outputs that are left out of the predictions.
    keys_to_ignore_at_inference: list[str] | None


class SupportsSavePretrained(Protocol):
    def save_pretrained(self, folder: str, /, **keywords: Any) -> Any:
        """Write the model, or its `config`. A model that is split over processes is given its `state_dict`."""


class SupportsFromPretrained(Protocol):
    def from_pretrained(self, folder: str, /) -> Any:
        """Load a model. The checkpoints of such a model get an index of its weights, which PaddleNLP can load."""


class SupportsCheckpointNames(Protocol):
    def checkpoint_names(self) -> Any:
        """Return the names of the tensors that a checkpoint holds, such as those of an adapter alone."""


class SupportsWeightBoxes(Protocol):
    def weight_boxes(self) -> Any:
        """Return, for each parameter, the blocks of the whole tensors that it holds."""


class SupportsStages(Protocol):
    def run_stage(self, stage: int, hidden: Any, /, *inputs: Any, **named_inputs: Any) -> Any:
        """Run one pipeline stage. The last returns the model's outputs, and the others return hidden states."""


class SupportsLaterSharding(Protocol):
    def follow_sharding(self, topology: Any, /) -> None:
        """Take the Trainer's topology, which differs from the model's own only in how it shards."""


class BuiltInModel(Protocol):
    """What the built-in models offer so that checkpoints hold their own files. It is not meant for other models."""

    #: The adapter's settings, a digest of the stored weights under it, and their quantization. Each may be None.
    lora_config: Any
    weights_fingerprint: str | None
    quantization: Any

    def save_config(self, folder: Any, /) -> None: ...
    def save_pretrained(self, folder: Any, /, **keywords: Any) -> Any: ...
    def read_pretrained(self, folder: Any, /) -> Any: ...
    def names_to_load(self, stored: Any, /) -> Any: ...
    def from_paddlenlp(self, tensors: Any, /) -> Any: ...


class ForeignAdapter(Protocol):
    """A `LoRAModel` of PaddleNLP or PaddleFormers, or a wrapper like it. It passes its calls on to `model`."""

    model: Any

    def get_trainable_state_dict(self) -> Any: ...


class ForeignPrefixModel(Protocol):
    """A `PrefixModelForCausalLM` of PaddleNLP or PaddleFormers."""

    prefix_encoder: Any
    prefix_config: Any


def offers(target: object, protocol: type[_Protocol]) -> TypeGuard[_Protocol]:
    """Return whether `target` has the protocol's members. `isinstance` would miss those that a wrapper forwards."""
    return all(hasattr(target, name) for name in _members(protocol))  # type: ignore[arg-type]


@functools.cache
def _members(protocol: type) -> list[str]:
    return [name for name in (*vars(protocol), *protocol.__annotations__) if not name.startswith("_")]
