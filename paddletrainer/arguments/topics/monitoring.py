from dataclasses import dataclass

from paddletrainer.arguments.enums import IntervalStrategy
from paddletrainer.arguments.fields import inert, setting
from paddletrainer.arguments.options import read_trackers


@dataclass
class EvaluationArguments:
    """Evaluation."""

    evaluation_strategy: IntervalStrategy = setting("no", "When to evaluate during training.")
    eval_steps: int | None = setting(None, "The steps between evaluations. The default is logging_steps.", at_least=0)
    minimum_eval_times: int | None = setting(
        None, "The least number of evaluations in a run. If needed, eval_steps is lowered to a multiple of 10."
    )
    max_evaluate_steps: int = setting(-1, "If positive, evaluation and prediction stop after this many batches.")
    prediction_loss_only: bool = setting(False, "Keep only the loss in evaluation, without logits or labels.")
    batch_eval_metrics: bool = setting(
        False, "Call compute_metrics on each batch, so that memory does not grow with the evaluation set."
    )
    eval_accumulation_steps: int | None = inert(None, "Outputs move to host memory after every batch.")
    load_best_model_at_end: bool = setting(False, "End training with the weights of the best checkpoint.")
    metric_for_best_model: str | None = setting(
        None, "The metric that ranks checkpoints, with or without the prefix eval_. The default is the loss."
    )
    greater_is_better: bool | None = setting(
        None, "Whether a higher metric_for_best_model is better. By default it is, unless the name ends in loss."
    )


@dataclass
class LoggingArguments:
    """Logs and trackers."""

    logging_strategy: IntervalStrategy = setting("steps", "When to log during training.")
    logging_steps: int = setting(500, "The number of steps between logs.")
    logging_first_step: bool = setting(False, "Also log after the first step.")
    log_on_each_node: bool = setting(True, "should_log is true on each machine's first process, not only on process 0.")
    disable_tqdm: bool | None = setting(None, "Turn off the progress bar, and print plain lines instead.")
    report_to: list[str] = setting(
        None,
        "The experiment trackers: tensorboard, visualdl, wandb, mlflow, swanlab, all (if installed) or none.",
        read=read_trackers,
    )
    logging_dir: str = setting(None, "The folder for the trackers' files. The default is output_dir/runs.")
    run_name: str = setting(None, "The run's name in trackers. The default is output_dir.")
    metrics_output_path: str | None = setting(None, "A folder in which each process writes its logs to a file.")
    skip_profile_timer: bool = setting(True, "If false, log the milliseconds of each phase of a step.")
    skip_memory_metrics: bool = setting(True, "If false, logs and results include the memory usage.")
    device_peak_tflops: float | None = setting(
        None, "The peak TFLOP/s of one device, for model FLOPs utilization (MFU). Known GPUs have a default.", above=0
    )
    count_trained_tokens: bool = setting(False, "Count the tokens trained on, and log the totals at each save.")
    pad_token_id: int = setting(0, "The token id that count_trained_tokens treats as padding.")
    wandb_api_key: str | None = setting(None, "The API key for Weights & Biases. It is never printed or saved.")
    wandb_http_proxy: str | None = setting(None, "The HTTP proxy for Weights & Biases.")
