"""The built-in model as users and the Trainer see it, apart from its head."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from paddletrainer.backend import devices
from paddletrainer.distributed import topology
from paddletrainer.distributed.shard import Box, Shard
from paddletrainer.engine.loss_parts import report_loss_parts
from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import LazyTensors
from paddletrainer.models import kernels, unpadding, vocabulary
from paddletrainer.models.config import TEXT_SECTION, DecoderConfig
from paddletrainer.models.kernels.precision import cast
from paddletrainer.models.layers.balance_bias import update_biases
from paddletrainer.models.layers.base import SpecLayer
from paddletrainer.models.layers.decoder import Backbone
from paddletrainer.models.layers.quantized_storage import QuantizedParameters
from paddletrainer.models.layers.region import Region
from paddletrainer.models.layers.storage import fill, fill_share, gather
from paddletrainer.models.lora import adapter_files
from paddletrainer.models.lora.config import LoRAConfig
from paddletrainer.models.lora.modules import FACTORS
from paddletrainer.models.lora.saved_weights import SavedWeights
from paddletrainer.models.specs.quantization import Quantization
from paddletrainer.models.specs.recompute import RecomputePlan
from paddletrainer.models.weights import folder, shapes
from paddletrainer.models.weights.paddlenlp_layout import from_paddlenlp
from paddletrainer.models.weights.untrained import UntrainedParts
from paddletrainer.monitoring.messages import warn_once

_DTYPES = ("float32", "bfloat16", "float16", "float64")


class DecoderModel(paddle.nn.Layer):
    """This rank's part of a decoder, on the layout of the training arguments. A subclass adds a head and `forward`."""

    #: The model plans its work from the values of a batch. Reading those from a device would make the host wait.
    takes_host_inputs = True
    #: No layer keeps a reference of its own to a weight, so sharding may still be gathering one when a pass begins.
    reads_weights_through_layers = True

    def __init__(self, config: DecoderConfig, dtype: Any = None, quantization: Quantization | None = None) -> None:
        super().__init__()
        self.config, self.spec, self.topology = config, config.spec(), topology.current()
        if problems := self.spec.layout_problems(self.topology.layout):
            raise UserError(" ".join(problems))
        #: The settings of the adapter, if the model has one.
        self.lora_config: LoRAConfig | None = None
        #: The weights of the base that the adapter holds too.
        self.saved_weights = SavedWeights()
        #: Whether an adapter has been merged into the weights, which then differ from the stored ones.
        self.has_merged_adapter = False
        #: Whether the token embedding has other rows than that of the stored model.
        self.has_new_tokens = False
        #: The rows of the stored model that were given to new tokens.
        self.new_token_ids: set[int] = set()
        #: How the projections are stored, if they are quantized. Only an adapter can then be trained.
        self.quantization = quantization
        #: A digest of the stored weights from which the model was loaded, without its adapter.
        self.weights_fingerprint: str | None = None
        #: What the model's folder held beside the text model. It is saved with the model.
        self.untrained_parts = UntrainedParts()
        #: Whole tensors, in groups, that `load_deferred` has yet to load. Only the commands defer their weights.
        self.deferred_weights: Iterable[Mapping[str, np.ndarray]] | None = None
        _warn_of_output_settings(config)
        kernels.try_fused(config.head_dim, self.topology.world)
        dtype = str(dtype or paddle.get_default_dtype()).removeprefix("paddle.")
        if dtype not in _DTYPES:
            raise UserError(f'dtype is "{dtype}", which a model cannot have. Use {", ".join(_DTYPES)}.')
        region = Region.of(self.topology)
        self.model = Backbone(self.spec, self.topology.pipeline.rank, region, getattr(paddle, dtype), quantization)

    def flatten(self, *inputs: Any, labelled_only: bool = False, whole: bool = False) -> unpadding.Tokens:
        """With `whole`, context parallel does not divide the tokens. Only a pass with a cache may ask for that."""
        if self.deferred_weights is not None:
            raise UserError("The model has no weights yet. Under sharding stage 3, run it only after `set_up`.")
        if self.training and paddle.is_grad_enabled():
            self._refuse_bare_quantization("trained")
            self.saved_weights.note_unfrozen()
        # The tensor ranks divide the tokens for routing, too.
        multiple = self.topology.tensor.size if self.topology.layout.sequence_parallel or self.config.mixture else 1
        rank, ranks = (0, 1) if whole else (self.topology.context.rank, self.topology.context.size)
        return unpadding.flatten(
            self.config, *inputs, labelled_only=labelled_only, multiple=multiple, context_rank=rank, context_ranks=ranks
        )

    def follow_sharding(self, groups: topology.Topology) -> None:
        """Take the Trainer's topology, so that a model which was built before its arguments can be sharded."""
        self.topology, region = groups, Region.of(groups)
        for layer in self.sublayers():
            if hasattr(layer, "region"):
                layer.region = region

    def disable_dropout(self) -> None:
        """Turn off all dropout in the model and in its current adapter, in training too. The config does not change."""
        if self.lora_config and (rate := self.lora_config.lora_dropout):
            warn_once(f"lora_dropout is {rate}, but has no effect, because this run turns off all dropout.")
        for layer in self.sublayers():
            if hasattr(layer, "dropout"):
                layer.dropout = 0.0

    def plan_recompute(self, plan: RecomputePlan) -> None:
        """Choose which parts of which layers the training argument `recompute` covers. This does not switch it on."""
        if unknown := sorted(set(plan.skipped_layers) - self.spec.layers.keys()):
            warn_once(
                f"no_recompute_layers holds {unknown}, but the model's layers run from 0 to "
                f"{len(self.spec.layers) - 1}. Those indices have no effect."
            )
        if plan.offloads_inputs and not devices.has_own_memory():
            warn_once("offload_recompute_inputs has no effect on a CPU, whose tensors are in host memory anyway.")
        self.model.recompute_plan = plan

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        *,
        new_token_ids: Iterable[int] = (),
    ) -> None:
        """Give the embedding and the head this many rows. Call it on every rank, before you build the Trainer.

        New rows start as the mean of the rows before them. So do the spare rows that `new_token_ids` now take.
        Under LoRA, both tables are then trained and saved with the adapter.
        """
        vocabulary.resize(self, new_num_tokens, pad_to_multiple_of, new_token_ids)

    @property
    def dtype(self) -> paddle.dtype:
        """The dtype of the parameters that are not quantized."""
        return next(each for _, each in self.named_parameters() if not hasattr(each, "is_quantized")).dtype

    @property
    def balance_loss_coef(self) -> float:
        """The weight of the routers' balance loss in the loss. It is 0 if the model has none."""
        return self.config.mixture.router.balance_loss_coef if self.config.mixture else 0.0

    def with_balance_loss(
        self, loss: paddle.Tensor, balance_losses: paddle.Tensor | None, weights: paddle.Tensor | None = None
    ) -> paddle.Tensor:
        """Report the mean of the samples' balance losses, and add it in training. `weights` are theirs in `loss`."""
        if balance_losses is None:
            return loss
        if weights is None:
            mean = balance_losses.mean()
        else:
            weights = weights.astype(balance_losses.dtype)
            mean = cast((balance_losses * weights).sum() / weights.sum().clip(min=1), loss.dtype)
        report_loss_parts({"balance_loss": mean})
        return loss + self.balance_loss_coef * mean if self.training else loss

    def load_weights(self, wholes: Mapping[str, np.ndarray]) -> None:
        """Load this rank's slices of the given whole tensors. Other parameters keep their values."""
        unique = {boxes: parameter for _, parameter, boxes in self._parameter_boxes()}  # Tied weights are read once.
        for boxes, parameter in unique.items():
            if boxes[0].name in wholes:
                fill(parameter, boxes, wholes)
        for layer in self._quantized_layers().values():
            if layer.boxes[0].name in wholes:
                layer.load(wholes)

    def defer(self, groups: Iterable[Mapping[str, np.ndarray]]) -> None:
        """Leave these weights to `load_deferred`. Until then the parameters are zeros, which take no memory."""
        self.deferred_weights = groups
        for parameter in self.parameters():
            parameter.awaits_values = True  # The engine then does not copy it from the first replica.

    def load_deferred(self, held: Iterable[tuple[paddle.Tensor, Shard]]) -> None:
        """Load `deferred_weights` into what this rank keeps under sharding stage 3. Every rank must call this."""
        groups, shares, self.deferred_weights = self.deferred_weights or (), list(held), None
        for parameter in self.parameters():
            vars(parameter).pop("awaits_values", None)
        by_name = {shard.boxes[0].name: (tensor, shard) for tensor, shard in shares if shard.boxes}
        for wholes in groups:
            for tensor, shard in shares:
                if shard.boxes and shard.boxes[0].name in wholes:
                    fill_share(tensor, shard, wholes)
            for path, layer in self._quantized_layers().items():
                if layer.boxes[0].name in wholes:
                    layer.load_shares({name: by_name[f"{path}.{name}"] for name in ("codes", "scales")}, wholes)

    def read_pretrained(self, name_or_folder: str | os.PathLike[str]) -> Mapping[str, np.ndarray]:
        """Read the whole tensors that `save_pretrained` wrote for a model like this one."""
        if self.lora_config:
            adapter = adapter_files.read_adapter(name_or_folder, self.config)
            adapter.warn_of_other_base(self.quantization)
            return adapter.tensors_for(self.lora_config)
        return folder.read_weights(name_or_folder, self.config)

    def from_paddlenlp(self, tensors: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Convert PaddleNLP's weights, or optimizer state of the same shapes, to whole tensors."""
        return from_paddlenlp(tensors, self.config)

    def save_pretrained(
        self, save_dir: str | os.PathLike[str], state_dict: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Write a folder that transformers loads too. A model with an adapter writes only that, as peft does.

        `state_dict` holds whole tensors. A model that is spread over processes gets them from `Trainer.save_model`.
        """
        self._refuse_bare_quantization("saved")
        wholes = self.whole_tensors() if state_dict is None else state_dict
        if self.lora_config:
            base = self.quantization, self.new_token_ids
            adapter_files.write_adapter(save_dir, self.config, self.lora_config, wholes, *base)
        else:
            folder.write_model(save_dir, self.config, wholes, self._dtype_name, self.untrained_parts)

    def save_config(self, save_dir: str | os.PathLike[str]) -> None:
        """Write the same files as `save_pretrained`, except for the weights that a checkpoint stores by rank."""
        if self.lora_config:
            adapter_files.write_adapter_config(save_dir, self.config, self.lora_config)
        else:
            folder.write_config(save_dir, self.config, self._dtype_name)
            self.untrained_parts.write_to_checkpoint(save_dir, self._dtype_name)

    # The Trainer looks up the following methods by name. See docs/own-model.md.

    def flops_per_token(self, length: int) -> float:
        """Count the FLOPs. A weight costs 2 in the forward pass, and 4 in the backward pass, or 2 if it is frozen."""
        return self.spec.flops(length, per_weight=4 if self.lora_config else 6)

    def weight_boxes(self) -> dict[str, tuple[Box, ...]]:
        return {name: boxes for name, _, boxes in self._parameter_boxes()}

    def checkpoint_names(self) -> set[str]:
        """Return the parameters that checkpoints store. With an adapter, the frozen base is left out."""
        self._refuse_bare_quantization("trained or saved")
        return self._adapter_names(self.saved_weights.holds()) if self.lora_config else set(self.weight_boxes())

    def names_to_load(self, stored: Collection[str]) -> set[str]:
        """Return the parameters to load from a checkpoint that has the whole tensors `stored`."""
        return self._adapter_names(self.saved_weights.to_load(stored)) if self.lora_config else self.checkpoint_names()

    def tied_parameters(self) -> list[paddle.Tensor]:
        """Return this rank's copy of a weight that the first and the last pipeline stage both hold."""
        if not self.config.tie_word_embeddings or self.topology.pipeline.size == 1:
            return []
        return [parameter for _, parameter, boxes in self._parameter_boxes() if boxes[0].name == shapes.EMBEDDING]

    def after_update(self, counts: list[Any]) -> dict[str, float]:
        if not self.config.mixture:
            return {}
        rate = self.config.mixture.router.bias_update_rate
        if rate and self.lora_config:
            warn_once("router_bias_update_rate has no effect under LoRA, because an adapter cannot store the biases.")
        return {"max_expert_load": update_biases(self, counts, 0.0 if self.lora_config else rate, self.topology)}

    def _refuse_stages(self, cure: str) -> None:
        if self.model.stage_count > 1:
            raise UserError(f"Under pipeline parallel, a process holds only its own stages of the model. {cure}")

    @property
    def _dtype_name(self) -> str:
        return str(self.dtype).removeprefix("paddle.")

    def _parameter_boxes(self) -> Iterator[tuple[str, paddle.Tensor, tuple[Box, ...]]]:
        for path, layer in self.named_sublayers():
            for name, boxes in layer.boxes.items() if isinstance(layer, SpecLayer) else ():
                yield f"{path}.{name}", getattr(layer, name), boxes

    def _adapter_names(self, of_base: Collection[str]) -> set[str]:
        first = {name: boxes[0].name for name, boxes in self.weight_boxes().items()}
        return {name for name, whole in first.items() if whole in of_base or whole.endswith(FACTORS)}

    def _quantized_layers(self) -> dict[str, QuantizedParameters]:
        return {path: layer for path, layer in self.named_sublayers() if isinstance(layer, QuantizedParameters)}

    def _refuse_bare_quantization(self, verb: str) -> None:
        if self.quantization and not self.lora_config:
            raise UserError(
                f"The model's weights are quantized ({self.quantization}), so only an adapter on them can be {verb}. "
                "Give it one with lora.attach, or load it without weight_quantize_algo."
            )

    def whole_tensors(self) -> Mapping[str, np.ndarray]:
        """Return what `save_pretrained` writes: all weights, or the adapter. Each is read when it is looked up."""
        if self.topology.layout.splits_model:
            raise UserError("This process holds only a part of the model. Save it with Trainer.save_model.")
        saved = self.checkpoint_names()
        held = [(parameter, boxes) for name, parameter, boxes in self._parameter_boxes() if name in saved]
        holders = {box.name: (parameter, boxes) for parameter, boxes in held for box in boxes}
        return LazyTensors(holders, lambda name: gather(*holders[name], self.topology.tensor)[name])


def _warn_of_output_settings(config: DecoderConfig) -> None:
    """In transformers these add to the result of every call. Here that would break the programs that unpack it."""
    cures = {
        "output_hidden_states": "Pass output_hidden_states=True to each call that needs them.",
        "output_attentions": "The models do not return the weights of attention.",
    }
    for key, cure in cures.items():
        if config.settings.get(key) or (config.settings.get(TEXT_SECTION) or {}).get(key):
            warn_once(f"The model's config sets {key}, which has no effect. {cure}")
