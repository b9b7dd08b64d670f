"""A Trainer for PaddlePaddle, with the names of `paddlenlp.trainer`. Paddle is imported when one of them needs it."""

import importlib
from pathlib import Path
from typing import Any

from paddletrainer.backend import runtime

__version__ = "0.1.0"

# Type checkers read these names from __init__.pyi, and a test keeps the two files equal.
_WITHOUT_PADDLE = {
    "arguments": "IntervalStrategy PdArgumentParser SchedulerType ShardingOption TrainingArguments strtobool",
    "callbacks.base": "TrainerCallback",
    "compat.arguments": "CompressionArguments Seq2SeqTrainingArguments",
    "data.tuning.one_conversation": "encode_conversation",
    "errors": "NonFiniteError UserError",
    "recipes.dpo": "DPOConfig",
    "recipes.finetune": "SFTConfig",
    "recipes.reward": "RewardConfig",
    "state": "EvalPrediction PredictionOutput TrainerControl TrainerState TrainOutput",
    "monitoring.timers": "Timers disable_timers get_timers set_timers",
}
_WITH_PADDLE = {
    "callbacks.ema": "EMACallback",
    "callbacks.flow": "DefaultFlowCallback EarlyStoppingCallback",
    "callbacks.gradients": "GradientLogger",
    "callbacks.handler": "CallbackHandler",
    "callbacks.progress": "PrinterCallback ProgressCallback",
    "callbacks.pruning": "PruningCallback",
    "checkpoint": "get_last_checkpoint",
    "compat.helpers": "RuntimeTimer default_logdir log_trainer_start set_hyrbid_parallel_seed speed_metrics",
    "compat.seq2seq": "Seq2SeqTrainer",
    "data.loading.collating": "DataCollatorWithPadding default_data_collator",
    "distributed.rng": "set_seed",
    "engine.loss_parts": "report_loss_parts",
    "optimization.schedules": "get_scheduler",
    "recipes.dpo.trainer": "DPOTrainer",
    "recipes.finetune.trainer": "SFTTrainer",
    "recipes.reward.trainer": "RewardTrainer",
    "trainer": "Trainer",
}
_HOMES = {name: module for module, names in (_WITHOUT_PADDLE | _WITH_PADDLE).items() for name in names.split()}

__all__ = sorted(_HOMES)

# PaddleNLP's submodule paths, such as paddletrainer.trainer_utils.
__path__.append(str(Path(__file__).parent / "compat" / "paths"))
runtime.before_paddle()
importlib.import_module(f"{__name__}.compat.imports").install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        return importlib.import_module(f"{__name__}.compat.names").lookup(__name__)(name)
    if _HOMES[name] in _WITH_PADDLE:
        runtime.load_paddle()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
