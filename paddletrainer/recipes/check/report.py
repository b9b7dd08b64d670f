"""The result of a check, as plain data."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from paddletrainer.arguments.findings import Findings
from paddletrainer.models.specs.attention import AttentionSpec
from paddletrainer.models.specs.experts import idle_parameters
from paddletrainer.recipes.arguments import RecipeArguments
from paddletrainer.recipes.check.cluster import Cluster
from paddletrainer.recipes.check.jobs import Job
from paddletrainer.recipes.check.layouts import COMFORTABLE, Option, ranked
from paddletrainer.recipes.check.memory import Memory, host_bytes
from paddletrainer.recipes.check.remedies import MOST_DEVICES, SHORTEST_ROW, Remedy, remedies
from paddletrainer.recipes.check.speed import UpdateTime
from paddletrainer.recipes.check.text import as_flags, as_size
from paddletrainer.recipes.check.weights import count_weights
from paddletrainer.recipes.recipe import Recipe

# If one of these is invalid, the arguments hold a placeholder layout, whose figures would mislead.
_LAYOUT_SETTINGS = {
    "layout",
    "sharding",
    "sharding_degree",
    "sharding_parallel_degree",
    "tensor_parallel_degree",
    "pipeline_parallel_degree",
    "virtual_pp_degree",
    "context_parallel_degree",
    "expert_parallel_degree",
    "use_expert_parallel",
}


def summarize(
    job: Job,
    recipe: Recipe,
    found: Findings,
    cluster: Cluster,
    device_memory: int | None,
) -> dict[str, Any]:
    args, config, work = job.args, job.config, job.workload()
    parameters = config and count_weights(config.spec()).total
    summary: dict[str, Any] = {
        "model": config and config.model_type,
        "parameters": parameters,
        "active_parameters": config and parameters and parameters - idle_parameters(config.spec()),
        "adapter_parameters": count_weights(config.spec(), lora_rank=job.lora_rank, adapter=job.adapter).total
        if config and job.lora_rank
        else None,
        "processes": args.world_size,
        "machines": cluster.machines,
        "layout": None if _LAYOUT_SETTINGS.intersection(found.invalid) else str(args.layout),
        "global_batch": args.global_batch,
        "steps": job.steps,
        "steps_are_estimated": job.is_estimated and args.do_train and args.max_steps <= 0,
        "data": job.data,
        "inert": found.inert,
        "memory": None,
        "host_memory": None,
        "estimated_seconds": None,
        "device_memory": device_memory,
        "layouts": None,
        "remedies": None,
        "warnings": list(dict.fromkeys([*found.warnings, *job.warnings, *_machine_warnings(cluster, args)])),
        "problems": list(dict.fromkeys([*found.problems, *job.problems])),
    }
    if not work:
        return summary
    present = Option(args.layout, work, cluster)
    if summary["layout"] and not work.spec.layout_problems(args.layout):
        summary["memory"] = _figures(present.memory)
        summary["host_memory"] = host_bytes(work, args.layout)
        summary["estimated_seconds"] = None if work.on_cpu else _figures(present.time)
        summary["warnings"] += _context_warnings(present)
    if device_memory:
        layouts = ranked(present, device_memory)
        summary["layouts"] = [_option(option, args) for option in layouts if option.memory.total <= device_memory]
        if not summary["layouts"]:
            summary["remedies"] = [_remedy(each, args) for each in remedies(job, recipe, cluster, device_memory)]
        _judge_fit(summary, layouts, device_memory)
    return summary


def _machine_warnings(cluster: Cluster, args: RecipeArguments) -> Iterator[str]:
    if cluster.per_machine == 1 < cluster.machines:
        yield "Each machine is taken to have one device, because --nproc counts those of all machines together."
    elif cluster.machines > 1 and cluster.per_machine % args.layout.tensor:
        yield (
            f"tensor_parallel_degree is {args.layout.tensor}, and a machine has {cluster.per_machine} devices. "
            "So every layer sends its activations between machines, which is slow. If your machines differ, "
            "give their number as --nnodes."
        )


def _context_warnings(option: Option) -> list[str]:
    layout, mixers = option.layout, dict.fromkeys(layer.mixer for layer in option.work.spec.layers.values())
    warnings = (
        mixer.kernel_heads(layout).waste_warning(mixer.heads // layout.tensor, layout.context)
        for mixer in mixers
        if isinstance(mixer, AttentionSpec)
    )
    return list(dict.fromkeys(filter(None, warnings)))


def _judge_fit(summary: dict[str, Any], found: list[Option], device_memory: int) -> None:
    total = summary["memory"]["total"] if summary["memory"] else 0
    if total > device_memory:
        cure = "Take one of the layouts that fit."
        if not summary["layouts"]:
            least = min(found, key=lambda option: option.memory.total)
            cure = f"No layout fits: the leanest, {least.layout}, needs {as_size(least.memory.total)}. " + (
                f"It would fit with {as_flags(summary['remedies'][0]['settings'])}."
                if summary["remedies"]
                else f"Nor does it fit on {MOST_DEVICES:,} devices with one row of {SHORTEST_ROW} tokens on each. "
                "Use a smaller model, or larger devices."
            )
        summary["problems"].append(f"A rank needs {as_size(total)}, and a device has {as_size(device_memory)}. {cure}")
    elif total > COMFORTABLE * device_memory:
        summary["warnings"].append(f"A rank needs over {COMFORTABLE:.0%} of a device's memory, so it may not fit.")


def _remedy(remedy: Remedy, args: RecipeArguments) -> dict[str, Any]:
    changes = [*remedy.kinds, *["recompute"] * bool(remedy.settings.get("recompute"))]
    rows = remedy.settings.get("per_device_train_batch_size", args.per_device_train_batch_size)
    changed = {"global_batch": remedy.option.micro_batches * rows, "settings": remedy.settings}
    return {"changes": changes} | _option(remedy.option, args) | changed


def _option(option: Option, args: RecipeArguments) -> dict[str, Any]:
    plan = option.work.recompute_plan
    recompute = {"granularity": plan.granularity, "layers": plan.num_layers if plan.method == "block" else None}
    return {
        "layout": str(option.layout),
        "global_batch": option.micro_batches * args.per_device_train_batch_size,
        "recompute": recompute if option.work.recompute else None,
        "memory": _figures(option.memory),
        "host_memory": host_bytes(option.work, option.layout),
        "estimated_seconds": _figures(option.time),
        "settings": option.settings() | option.recompute_changes(args),
    }


def _figures(parts: Memory | UpdateTime) -> dict[str, float]:
    return asdict(parts) | {"total": parts.total}
