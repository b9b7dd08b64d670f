"""The smallest changes with which a job would fit, when none of its layouts does."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from paddletrainer.arguments import OptimizerNames
from paddletrainer.models.specs.quantization import NF4, Quantization
from paddletrainer.recipes.check.cluster import Cluster
from paddletrainer.recipes.check.jobs import Job
from paddletrainer.recipes.check.layouts import Option, candidates, ranked
from paddletrainer.recipes.check.memory import Workload
from paddletrainer.recipes.recipe import Recipe

MOST_DEVICES, SHORTEST_ROW = 1024, 128
Changes = dict[str, Any]


@dataclass(frozen=True)
class Remedy:
    """`settings` are those that differ from the job's, with `nproc` and `nnodes` for devices and machines."""

    kinds: tuple[str, ...]
    settings: Changes
    option: Option


def remedies(job: Job, recipe: Recipe, cluster: Cluster, device_memory: int) -> list[Remedy]:
    """Return each minimal set of changes that fits. The sets that need no more devices come first."""
    search = _RemedySearch(job, recipe, cluster, device_memory)
    steps = {kind: listed for kind, listed in search.steps() if listed}
    found: list[Remedy] = []
    if not search.fits([listed[-1] for listed in steps.values()]):
        return found
    for kinds in (kinds for size in range(len(steps)) for kinds in combinations(steps, size + 1)):
        is_needless = any({*remedy.kinds} <= {*kinds} for remedy in found)
        if not is_needless and search.fits([steps[kind][-1] for kind in kinds]):
            found.append(search.mildest({kind: steps[kind] for kind in kinds}))
    return sorted(found, key=lambda remedy: "nproc" in remedy.settings)


@dataclass(frozen=True)
class _RemedySearch:
    job: Job
    recipe: Recipe
    cluster: Cluster
    device_memory: int

    def steps(self) -> Iterator[tuple[str, list[Changes]]]:
        """Yield each kind of change with its steps. The kinds and steps that change a run least come first."""
        job, args = self.job, self.job.args
        batch = args.per_device_train_batch_size
        rows = batch * args.gradient_accumulation_steps
        sizes = [size for size in range(min(batch - 1, 1024), 0, -1) if rows % size == 0]
        splits = [{"per_device_train_batch_size": size, "gradient_accumulation_steps": rows // size} for size in sizes]
        yield "a smaller micro-batch", splits
        sixteen_bits = ({} if args.bf16 or args.fp16 else {"bf16": True}) | {"fp16_opt_level": "O2"}
        yield "16-bit weights", self._if_new(sixteen_bits)
        yield "an offloaded optimizer", self._if_new({"offload_optim": True})
        yield "offloaded inputs", self._if_new({"offload_recompute_inputs": True})
        yield "8-bit AdamW", self._if_new({"optim": "adamw_8bit"}) if args.optim.value != "muon" else []
        yield "more devices", [{"nproc": count} for count in self._larger_clusters()]
        # An adapter on random weights would learn little, so it is no remedy for pretraining from scratch.
        may_adapt = self.recipe.offers_lora and (self.recipe.start.loads_weights or job.lora_rank)
        yield "LoRA", [{"lora": True}] if may_adapt and not job.lora_rank else []
        yield "quantized weights", [self._quantizing()] if may_adapt and not job.quantization else []
        lengths = reversed(_powers_of_two(SHORTEST_ROW, (job.length - 1) // self.recipe.length_factor))
        yield "shorter rows", [{self.recipe.length_setting: length} for length in lengths]

    def _if_new(self, step: Changes) -> list[Changes]:
        return [step] if self._workload(step) != self.job.workload() else []

    def _quantizing(self) -> Changes:
        """Return the settings for nf4. Without an adapter they save nothing, so a remedy has them only with LoRA."""
        asked = self.recipe.start.lora
        needed: Changes = {"qlora_weight_blocksize": Quantization.block_size, "qlora_weight_double_quant": False}
        if self.job.lora_rank:  # A stored adapter may be named as the model, and trains without this switch.
            needed["lora"] = True
        return {"weight_quantize_algo": NF4} | {name: to for name, to in needed.items() if getattr(asked, name) != to}

    def _larger_clusters(self) -> list[int]:
        """Double the machines. A job on a single machine goes through the powers of two."""
        unit = self.cluster.per_machine if self.cluster.machines > 1 else 1
        return [unit * count for count in _powers_of_two(self.cluster.devices // unit + 1, MOST_DEVICES // unit)]

    def fits(self, steps: Sequence[Changes]) -> bool:
        leanest = (option.recomputing("full") for option in candidates(self._changed(_merged(steps))))
        return any(option.memory.total <= self.device_memory for option in leanest)

    def mildest(self, steps: Mapping[str, list[Changes]]) -> Remedy:
        """Take back as much as possible of each change, starting with the one that costs the user most."""
        chosen = {kind: listed[-1] for kind, listed in steps.items()}
        for kind in reversed(list(steps)):
            chosen[kind] = next(step for step in steps[kind] if self.fits([*(chosen | {kind: step}).values()]))
        changes, args = _merged([*chosen.values()]), self.job.args
        found = ranked(self._changed(changes), self.device_memory)
        option = next(option for option in found if option.memory.total <= self.device_memory)
        changes.pop("gradient_accumulation_steps", None)
        if "nproc" in changes:
            changes["nnodes"] = option.cluster.machines
        before = self._changed({}).settings()
        layout = {name: value for name, value in option.settings().items() if value != before[name]}
        return Remedy(tuple(steps), changes | layout | option.recompute_changes(args), option)

    def _changed(self, changes: Changes) -> Option:
        """Return the job after `changes`, still on its present layout."""
        cluster = self.cluster.resized(changes["nproc"]) if "nproc" in changes else self.cluster
        return Option(self.job.args.layout, self._workload(changes), cluster)

    def _workload(self, changes: Changes) -> Workload:
        job = replace(self.job, args=copy.copy(self.job.args))
        for name, value in changes.items():
            if name == "lora":
                job.lora_rank = job.lora_rank or self.recipe.start.lora.lora_rank
            elif name == "weight_quantize_algo":
                job.quantization = Quantization(value)
            elif name == "optim":
                job.args.optim = OptimizerNames(value)
            elif name == self.recipe.length_setting:
                job.length = value * self.recipe.length_factor
            elif name != "nproc":
                setattr(job.args, name, value)
        work = job.workload()
        assert work is not None
        return work


def _merged(steps: Sequence[Changes]) -> Changes:
    return {name: value for step in steps for name, value in step.items()}


def _powers_of_two(least: int, most: int) -> list[int]:
    return [1 << power for power in range(max(most, 0).bit_length()) if 1 << power >= least]
