"""PaddleNLP's `trainer.trainer_utils`."""

from paddletrainer.arguments import IntervalStrategy, OptimizerNames, SchedulerType, ShardingOption
from paddletrainer.arguments import IntervalStrategy as EvaluationStrategy
from paddletrainer.backend.nested import find_batch_size
from paddletrainer.checkpoint import get_last_checkpoint
from paddletrainer.compat.helpers import (
    IterableDatasetShard,
    log_trainer_start,
    set_hyrbid_parallel_seed,
    speed_metrics,
)
from paddletrainer.compat.names import lookup
from paddletrainer.data.loading.loaders import has_length
from paddletrainer.distributed.rng import set_seed
from paddletrainer.monitoring.memory import MemoryTracker as TrainerMemoryTracker
from paddletrainer.optimization.schedules import get_scheduler
from paddletrainer.state import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, EvalPrediction, PredictionOutput, TrainOutput

__all__ = [
    "PREFIX_CHECKPOINT_DIR",
    "EvalLoopOutput",
    "EvalPrediction",
    "EvaluationStrategy",
    "IntervalStrategy",
    "IterableDatasetShard",
    "OptimizerNames",
    "PredictionOutput",
    "SchedulerType",
    "ShardingOption",
    "TrainOutput",
    "TrainerMemoryTracker",
    "find_batch_size",
    "get_last_checkpoint",
    "get_scheduler",
    "has_length",
    "log_trainer_start",
    "set_hyrbid_parallel_seed",
    "set_seed",
    "speed_metrics",
]
__getattr__ = lookup(__name__)
