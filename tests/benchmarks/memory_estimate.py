"""The memory that `check` predicts, over what Paddle's allocator reports for the fullest rank of a real run.

python -m tests.benchmarks.memory_estimate
"""

import math
import tempfile
from dataclasses import asdict
from unittest import mock

import numpy as np
import paddle

from paddletrainer import Trainer
from paddletrainer.models import AutoConfig, AutoModelForCausalLM, LoRAConfig, lora
from paddletrainer.recipes.check.jobs import Job
from paddletrainer.recipes.check.memory import fullest_rank
from tests.equivalence.layouts import arguments, parse, run_on
from tests.toys import on

MODEL = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 4000,
}
CASES = ["one", "one+recompute", "one+lora", "stage1", "stage2", "stage3", "tp2", "tp2+sp", "pp2"]


def allocated():
    if paddle.get_device() == "cpu":
        return paddle.base.core.host_memory_stat_current_value("Allocated", 0)
    return paddle.device.cuda.memory_allocated()


def peak_since_last_call():
    if paddle.get_device() == "cpu":
        peak = paddle.base.core.host_memory_stat_peak_value("Allocated", 0)
        paddle.base.core.host_memory_stat_reset_peak_value("Allocated", 0)
    else:
        peak = paddle.device.cuda.max_memory_allocated()
        paddle.device.cuda.reset_max_memory_allocated()
    return peak


# The CPU kernels keep large tensors in a pool of their own, which the allocator would not see.
@mock.patch("paddletrainer.models.kernels.cpu.memory.SMALLEST", math.inf)
def compare(layout, folder, settings, lora_rank, length):
    """On a rank: the bytes measured and estimated. The layout must accumulate twice, and release its gradients."""
    rows = 4 * parse(layout)[1]
    args = arguments(layout, folder, rows, max_steps=2)
    config, before, marks = AutoConfig.for_model(**settings), allocated(), {}
    model = AutoModelForCausalLM.from_config(config)
    if lora_rank:
        lora.attach(model, LoRAConfig(r=lora_rank))

    def mark(name):
        return lambda event: marks.update({(name, event.state.global_step): (allocated(), peak_since_last_call())})

    ids = np.random.RandomState(0).randint(0, config.vocab_size, (2 * rows, length))
    events = on(**{name: mark(name) for name in ("step_begin", "substep_end", "optimizer_begin", "step_end")})
    Trainer(
        model, args=args, train_dataset=[{"input_ids": row, "labels": row} for row in ids], callbacks=[events]
    ).train()

    start, idle = marks["step_begin", 0][0], marks["step_begin", 1][0]
    # A pipeline has no moment between its micro-batches.
    filled = marks["optimizer_begin" if args.layout.pipeline > 1 else "substep_end", 1][0]
    peak = max(peak for (name, step), (_, peak) in marks.items() if step >= 1 and name != "step_begin")
    measured = {"weights": start - before, "gradients": filled - idle, "optimizer": idle - start}
    measured |= {"activations": peak - filled, "total": peak - before}
    memory = fullest_rank(Job(args, config, length, lora_rank).workload(), args.layout)
    return measured, asdict(memory) | {"activations": memory.activations + memory.buffers, "total": memory.total}


def main():
    names = ("weights", "gradients", "optimizer", "activations", "total")
    print(f"{'estimate / measured':22}", *(f"{name:>12}" for name in names))
    for case in CASES:
        layout = f"{case.removesuffix('+lora')}+x2+release"
        with tempfile.TemporaryDirectory() as folder:
            ranks = run_on(layout, compare, folder, MODEL, 16 * case.endswith("+lora"), length=256)
        measured, estimated = max(ranks, key=lambda rank: rank[0]["total"])
        print(f"{case:22}", *(f"{estimated[name] / measured[name]:12.2f}" for name in names), flush=True)


if __name__ == "__main__":
    from tests.benchmarks import memory_estimate  # ranks find their function by its module's name

    memory_estimate.main()
