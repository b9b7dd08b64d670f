"""The stack of decoder layers. Hidden states are [tokens, channels], with no padding."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import paddle

from paddletrainer.backend import devices
from paddletrainer.models.generation.cache import KeyValueCache
from paddletrainer.models.kernels.precision import Dtypes, cast
from paddletrainer.models.layers.balance import RoutingRecord
from paddletrainer.models.layers.base import SpecLayer, runs
from paddletrainer.models.layers.input_offload import InputOffload
from paddletrainer.models.layers.pass_context import PassContext
from paddletrainer.models.layers.region import Region
from paddletrainer.models.outputs import backward_once
from paddletrainer.models.specs.decoder import Branch, LayerSpec, ModelSpec
from paddletrainer.models.specs.quantization import Quantization
from paddletrainer.models.specs.recompute import RecomputePlan
from paddletrainer.models.unpadding import Samples, Tokens
from paddletrainer.parallel.recompute import recompute


@runs(LayerSpec)
class DecoderLayer(SpecLayer):
    enable_recompute = False

    def forward(self, hidden: paddle.Tensor, context: PassContext, recomputed: str | None = "full") -> paddle.Tensor:
        """`recomputed` is the granularity at which this call is recomputed, if `enable_recompute` is set."""
        part = recomputed if self.enable_recompute and self.training else None
        return recompute(self._run, hidden, context) if part == "full" else self._run(hidden, context, part)

    def _run(self, hidden: paddle.Tensor, context: PassContext, part: str | None = None) -> paddle.Tensor:
        if part == "full_attn":
            hidden = recompute(self._attend, hidden, context)
        else:
            hidden = self._attend(hidden, replace(context, recomputes_attention_kernel=True) if part else context)
        return self._add_branch(hidden, self.spec.branches()[1], context)

    def _attend(self, hidden: paddle.Tensor, context: PassContext) -> paddle.Tensor:
        return self._add_branch(hidden, self.spec.branches()[0], context)

    def _add_branch(self, hidden: paddle.Tensor, names: Branch, context: PassContext) -> paddle.Tensor:
        norm, block = getattr(self, names.norm), getattr(self, names.block)
        dtype, layout, kept = context.dtypes.products, self.region.layout, hidden.detach()
        # The norm keeps its input anyway, so its output is recomputed. Stage 3 would have freed its weight by then.
        recompute_x = (lambda: cast(norm.forward(kept), dtype)) if layout.sharding_stage < 3 else None
        branch = block(cast(norm(hidden), dtype), recompute_x, context)
        if names.norm_after:
            branch = getattr(self, names.norm_after)(cast(branch, hidden.dtype))
        branch = self.region.dropout(branch, self.dropout * self.training, is_split=layout.sequence_parallel)
        return hidden + cast(branch, hidden.dtype)


class Backbone(SpecLayer):
    """Turns tokens into the hidden states that a head reads. It holds the parts of one pipeline rank."""

    def __init__(
        self,
        spec: ModelSpec,
        pipeline_rank: int,
        region: Region,
        dtype: paddle.dtype,
        quantization: Quantization | None = None,
    ) -> None:
        super().__init__(spec.held_by(region.layout, pipeline_rank), "model", region, dtype)
        self.stages, self.quantization = spec.stages(region.layout, pipeline_rank), quantization
        self.stage_count = region.layout.pipeline * region.layout.virtual_stages
        self.recompute_plan = RecomputePlan()
        self._frequencies: dict[Hashable, paddle.Tensor] = {}
        for name, table in self.spec.embeddings.items():
            self.add_sublayer(name, self.build(table, f"model.{name}"))
        self.layers = paddle.nn.LayerDict()
        for index, layer in self.spec.layers.items():
            self.layers[str(index)] = self.build(layer, f"model.layers.{index}")
        if self.spec.norm:
            self.norm = self.build(self.spec.norm, "model.norm")

    def forward(
        self,
        stage: int,
        hidden: paddle.Tensor,
        tokens: Tokens,
        dtypes: Dtypes,
        cache: KeyValueCache | None = None,
        routing: RoutingRecord | None = None,
        layer_inputs: list[paddle.Tensor] | None = None,
    ) -> paddle.Tensor:
        """Run one pipeline stage on the hidden states of the stage before it. The first stage ignores `hidden`.

        The input of each layer is appended to `layer_inputs`, if that is given.
        """
        if stage == 0:
            hidden = self.embed_tokens(tokens.on_device, "ids", dtypes.stream, feeds_head=layer_inputs is None)
            if "embed_positions" in self.spec.embeddings:
                hidden = hidden + self.embed_positions(tokens.on_device, "positions", dtypes.stream)
            hidden = self.region.dropout(hidden, self.dropout * self.training, self.region.layout.sequence_parallel)
        ends = tokens.on_device["sample_ends"] if devices.has_own_memory() else None
        samples, routing = Samples(tokens.samples.lengths, ends), routing or RoutingRecord()
        context = PassContext(tokens, samples, dtypes, cache, self._frequencies, routing=routing)
        offload = InputOffload() if devices.has_own_memory() and paddle.is_grad_enabled() else None
        for indices, part in self.recompute_plan.units(self.stages[stage]):
            layers = [self.layers[str(index)] for index in indices]
            if layer_inputs is not None:
                # They stay on the device, so offloading or grouping layers would save nothing.
                for layer in layers:
                    layer_inputs.append(hidden)
                    hidden = layer(hidden, context, part)
                continue
            is_recomputed = all(layer.enable_recompute and layer.training for layer in layers)
            run = partial(self._run_layers, context=context, layers=layers, recomputed=part)
            if is_recomputed and len(layers) > 1:
                run = partial(self._recompute_together, context=context, layers=layers)
            is_offloaded = is_recomputed and self.recompute_plan.offloads(part)
            hidden = offload.run(run, hidden) if offload and is_offloaded else run(hidden)
        return backward_once(cast(self.norm(hidden), dtypes.products)) if stage == self.stage_count - 1 else hidden

    def _recompute_together(
        self, hidden: paddle.Tensor, context: PassContext, layers: list[DecoderLayer]
    ) -> paddle.Tensor:
        return recompute(self._run_layers, hidden, context, layers, None)

    def _run_layers(
        self, hidden: paddle.Tensor, context: PassContext, layers: list[DecoderLayer], recomputed: str | None
    ) -> paddle.Tensor:
        for layer in layers:
            hidden = layer(hidden, context, recomputed)
        return hidden
