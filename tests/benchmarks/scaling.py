"""Two data-parallel ranks against one, with one core each, at 8 micro-batches an update."""

from statistics import median

from tests.benchmarks import measuring, workloads

MICRO_BATCHES, STEPS = 8, 3


def speed(options, rows, processes):
    flags = ["--gradient_accumulation_steps", MICRO_BATCHES, "--device", "cpu"]
    run = measuring.alone(measuring.finetune(options.model, rows, 1, STEPS, *flags, processes=processes, threads=1))
    return run.speed([processes * MICRO_BATCHES * workloads.PRETRAINING_LENGTH] * STEPS)


def main(options):
    rows = [workloads.shifted(row) for row in workloads.all_rows("pretraining", options.model, options.data)]
    pairs = [(speed(options, rows, 1), speed(options, rows, 2)) for _ in range(options.repeats)]
    one, two = map(median, zip(*pairs, strict=True))
    print(
        f"\nData parallel, one core a rank: {one:.1f} tokens/s with one rank and {two:.1f} with two, "
        f"ratio {two / one:.2f} (target: at least 1.7)"
    )
