"""The memory that `check` predicts, over what Paddle's allocator reports for the fullest rank of a real run.

python -m tests.benchmarks.memory_estimate [--simulator]

Without the option, a small model trains in float32. With it, a larger one trains in bfloat16 on the simulator.
"""

import math
import os
import sys
import tempfile
from dataclasses import asdict
from unittest import mock

import numpy as np

from paddletrainer.backend import devices
from paddletrainer.backend.runtime import load_paddle
from tests import simulator

if __name__ == "__main__" and "--simulator" in sys.argv:  # This must come before the import of Paddle.
    os.environ.update(simulator.environment())
    load_paddle()
    simulator.set_up()

from paddletrainer import Trainer
from paddletrainer.models import AutoConfig, LoRAConfig, RecomputePlan, lora
from paddletrainer.models.causal_lm import CausalLM
from paddletrainer.models.layers.router import Router
from paddletrainer.recipes.check.adapters import AdapterParts
from paddletrainer.recipes.check.jobs import Job
from paddletrainer.recipes.check.memory import fullest_rank
from tests.equivalence.layouts import arguments, parse, run_on
from tests.toys import on

SMALL = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 4000,
}
LARGE = SMALL | {"hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 32000}
MIXTURE = LARGE | {"model_type": "qwen3_moe", "head_dim": 128, "moe_intermediate_size": 512}
MIXTURE |= {"num_experts": 16, "num_experts_per_tok": 4}
CASES = ["one", "one+recompute", "one+lora", "stage1", "stage2", "stage3", "tp2", "tp2+sp", "pp2", "cp4"]
MIXTURE_CASES = [
    "one",
    "one+recompute",
    "one+lora",
    "ep2",
    "stage2+ep2",
    "stage3",
    "stage3+ep2",
    "tp2+sp+ep2",
    "cp2+ep2",
]
#: The precisions of the simulator's runs.
BFLOAT16 = {
    "O1": {"bf16": True, "fp16_opt_level": "O1"},
    "O2": {"bf16": True, "fp16_opt_level": "O2"},
    "O2 master_grad": {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True},
}


def allocated():
    if devices.has_own_memory():
        return load_paddle().device.memory_allocated()
    return load_paddle().base.core.host_memory_stat_current_value("Allocated", 0)


def peak_since_last_call():
    paddle = load_paddle()
    if devices.has_own_memory():
        peak = paddle.device.max_memory_allocated()
        paddle.device.reset_max_memory_allocated()
    else:
        peak = paddle.base.core.host_memory_stat_peak_value("Allocated", 0)
        paddle.base.core.host_memory_stat_reset_peak_value("Allocated", 0)
    return peak


def choose_in_turn(router, scores):
    """Load the experts evenly. Weights of zero would send all tokens to the same ones."""
    choices = np.arange(len(scores) * router.spec.top_k) % router.spec.outputs
    return load_paddle().to_tensor(choices.reshape(len(scores), -1))


@mock.patch.object(Router, "choose", choose_in_turn)
# The CPU kernels keep large tensors in a pool of their own, which the allocator would not see.
@mock.patch("paddletrainer.models.kernels.cpu.memory.SMALLEST", math.inf)
def compare(
    layout, folder, settings, lora_rank, length, quantization=None, plan=None, batch=2, variant=None, **precision
):
    """On a rank: the bytes measured and estimated. The layout must accumulate, and release its gradients."""
    _, replicas, flags = parse(layout)
    rows = batch * replicas * flags["gradient_accumulation_steps"]
    args = arguments(layout, folder, rows, max_steps=2, **precision)
    config, before, marks = AutoConfig.for_model(**settings), allocated(), {}
    # The weights stay zero, because their values do not affect memory.
    model = CausalLM(config, "bfloat16" if precision.get("fp16_opt_level") == "O2" else "float32", quantization)
    model.plan_recompute(plan := plan or RecomputePlan())
    adapter = LoRAConfig(r=lora_rank, **variant or {}) if lora_rank else None
    if adapter:
        lora.attach(model, adapter)

    def mark(name):
        return lambda event: marks.update({(name, event.state.global_step): (allocated(), peak_since_last_call())})

    ids = np.random.RandomState(0).randint(0, config.vocab_size, (2 * rows, length + 1))
    events = on(**{name: mark(name) for name in ("step_begin", "substep_end", "optimizer_begin", "step_end")})
    dataset = [{"input_ids": row[:-1], "labels": row[1:]} for row in ids]
    Trainer(model, args=args, train_dataset=dataset, callbacks=[events]).train()

    start, idle = marks["step_begin", 0][0], marks["step_begin", 1][0]
    # A pipeline has no moment between its micro-batches.
    # Nor has an accelerator under stages 2 and 3 one at which no bucket is on its way.
    is_busy = args.layout.pipeline > 1 or (args.layout.sharding_stage > 1 and devices.has_own_memory())
    filled = marks["optimizer_begin" if is_busy else "substep_end", 1][0]
    peak = max(peak for (name, step), (_, peak) in marks.items() if step >= 1 and name != "step_begin")
    measured = {"weights": start - before, "gradients": filled - idle, "optimizer": idle - start}
    measured |= {"activations": peak - filled, "total": peak - before}
    args.recompute_plan = plan  # Only the recipes' arguments have one.
    job = Job(args, config, length, lora_rank, quantization=quantization, adapter=AdapterParts.of(adapter, config))
    job.lora_dropout = bool(adapter and adapter.lora_dropout)
    memory = fullest_rank(job.workload(), args.layout)
    return measured, asdict(memory) | {"activations": memory.activations + memory.buffers, "total": memory.total}


def compare_on_simulator(*given, **precision):
    """On a rank: `compare` without the arithmetic of large tensors, so that a large model takes little time."""
    simulator.configure(skip_arithmetic=True)
    try:
        return compare(*given, **precision)
    finally:
        simulator.configure()


def fullest(case, function, settings, length, **precision):
    """The measured and the estimated bytes of the fullest rank. A `case` is a layout, which may end in "+lora"."""
    # A pipeline needs more micro-batches than stages to reach its steady state.
    layout = f"{case.removesuffix('+lora')}+x{4 if 'pp' in case else 2}+release"
    lora_rank = 16 * case.endswith("+lora")
    with tempfile.TemporaryDirectory() as folder:
        ranks = run_on(layout, function, folder, settings, lora_rank, length, **precision)
    return max(ranks, key=lambda rank: rank[0]["total"])


def main():
    names = ("weights", "gradients", "optimizer", "activations", "total")
    runs = {"float32": (CASES, compare, SMALL, 256, {})}
    if "--simulator" in sys.argv:
        runs = {
            f"{kind}{name}": (cases, compare_on_simulator, model, 4096, precision)
            for kind, cases, model in (("", CASES, LARGE), ("experts, ", MIXTURE_CASES, MIXTURE))
            for name, precision in BFLOAT16.items()
        }
    for title, (cases, *given, precision) in runs.items():
        print(f"{title:24}", *(f"{name:>12}" for name in names))
        for case in cases:
            measured, estimated = fullest(case, *given, **precision)
            print(f"{case:24}", *(f"{estimated[name] / measured[name]:12.2f}" for name in names), flush=True)


if __name__ == "__main__":
    from tests.benchmarks import memory_estimate  # Ranks find their function by its module's name.

    memory_estimate.main()
