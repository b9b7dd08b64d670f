"""What each pipeline rank holds. `check` tries thousands of layouts, so equal layers and ranks are counted once."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from paddletrainer.distributed.layout import Layout
from paddletrainer.models.specs.decoder import LayerSpec, ModelSpec
from paddletrainer.models.specs.recompute import RecomputePlan
from paddletrainer.recipes.check.adapters import AdapterParts
from paddletrainer.recipes.check.weights import Compression, Weights, count_weights, layer_weights


class Unit(NamedTuple):
    """Neighbouring layers that are recomputed together. `part` is a granularity, or None if nothing is recomputed."""

    layers: tuple[LayerSpec, ...]
    part: str | None


class PipelineRank:
    def __init__(self, model: ModelSpec, layout: Layout, index: int, adapter: AdapterParts | None) -> None:
        self.adapter = adapter
        self.index, self._held = index, model.held_by(layout, index)
        self._stages = model.stages(layout, index).values()
        #: How often the rank holds each kind of layer, and the parts that it holds beside its layers.
        self.layers, self.ends = Counter(self._held.layers.values()), replace(self._held, layers={})
        self._units: dict[RecomputePlan | None, Counter[Unit]] = {}
        self._weights: dict[Hashable, Weights] = {}

    def units(self, plan: RecomputePlan | None) -> Counter[Unit]:
        if plan not in self._units:
            followed = plan or RecomputePlan(skipped_layers=self._held.layers)
            units = (unit for stage in self._stages for unit in followed.units(stage))
            self._units[plan] = Counter(Unit(tuple(self._held.layers[i] for i in run), part) for run, part in units)
        return self._units[plan]

    def weights(self, layout: Layout, lora_rank: int = 0, compression: Compression | None = None) -> Weights:
        """Count the parameters, or with a `lora_rank` those that an adapter trains."""
        key = layout.tensor, layout.expert, lora_rank, compression
        if key not in self._weights and lora_rank and self.adapter:
            self._weights[key] = count_weights(self._held, *key, self.adapter)
        if key not in self._weights:
            counted = [(layer_weights(layer, *key), count) for layer, count in self.layers.items()]
            self._weights[key] = Weights.of([*counted, (count_weights(self.ends, *key), 1)])
        return self._weights[key]


class PipelineRanks:
    """The ranks of one model, for each number of stages."""

    def __init__(self, model: ModelSpec, adapter: AdapterParts | None = None) -> None:
        self.model, self._adapter = model, adapter
        self._distinct: dict[tuple[int, int, RecomputePlan | None], list[PipelineRank]] = {}
        self._all: dict[tuple[int, int], list[PipelineRank]] = {}

    def distinct(self, layout: Layout, plan: RecomputePlan | None) -> list[PipelineRank]:
        """Leave out a rank that does the same as an earlier one, which has more micro-batches under way."""
        if (stages := (layout.pipeline, layout.virtual_stages)) not in self._all:
            self._all[stages] = [PipelineRank(self.model, layout, i, self._adapter) for i in range(layout.pipeline)]
        if (key := (*stages, plan)) not in self._distinct:
            kinds: dict[Hashable, PipelineRank] = {}
            for rank in self._all[stages]:
                adapted = self._adapter and rank.weights(Layout(), 1)  # Equal layers may differ in their adapters.
                kinds.setdefault((*rank.ends.children(), *rank.units(plan).items(), adapted), rank)
            self._distinct[key] = list(kinds.values())
        return self._distinct[key]
