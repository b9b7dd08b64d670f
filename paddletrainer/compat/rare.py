"""Names of PaddleNLP and PaddleFormers that few scripts import. `compat.names` finds them here."""

import enum
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NewType

import paddle

from paddletrainer.arguments.options import TRACKER_PACKAGES, is_installed
from paddletrainer.arguments.values import words
from paddletrainer.backend import devices
from paddletrainer.callbacks.trackers import INTEGRATION_TO_CALLBACK
from paddletrainer.compat.helpers import Documented, nested_concat, nested_truncate
from paddletrainer.distributed import rng, topology
from paddletrainer.errors import UserError
from paddletrainer.optimization.schedules import get_scheduler
from paddletrainer.trainer import Trainer
from paddletrainer.training.evaluation import gather_rows

DataClass = NewType("DataClass", object)
DataClassType = NewType("DataClassType", object)
autocast = paddle.amp.auto_cast
empty_device_cache, is_paddle_cuda_available = devices.empty_cache, devices.is_cuda_build
numpy_pad_and_concatenate = paddle_pad_and_concatenate = nested_concat
log_metrics, metrics_format = Trainer.log_metrics, Trainer.metrics_format
save_metrics, save_state = Trainer.save_metrics, Trainer.save_state
# The nodes of a job share their disk here, so no file needs to be sent.
distributed_isfile = os.path.isfile


class ExplicitEnum(enum.Enum):
    """An enum whose error for an unknown value lists the known ones."""

    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ValueError(f"{value!r} is not a {cls.__name__}. Use one of {[member.value for member in cls]}.")


def distributed_file(filename: str) -> str:
    return filename


def distributed_concat(tensor: Any, num_total_examples: int | None = None) -> Any:
    """Join the rows of all processes, in the order of their ranks."""
    joined = gather_rows(tensor, topology.current().world)
    return joined if num_total_examples is None else nested_truncate(joined, num_total_examples)


def is_main_process(local_rank: int) -> bool:
    return local_rank in (-1, 0)


def total_processes_number(local_rank: int) -> int:
    return 1 if local_rank == -1 else topology.current().world.size


def set_random_seed(seed_: int, data_parallel_random_init: bool = False, *_: Any, **__: Any) -> None:
    """Call `set_seed`. Replicas take the first one's weights in any case, so they need no seeds of their own."""
    rng.set_seed(seed_)


def should_skip_data(global_step: int, skip_data_intervals: Iterable[Sequence[int]] | None) -> bool:
    return any(first <= global_step <= last for first, last in skip_data_intervals or ())


def split_parallel_config(parallel_config: str) -> set[str]:
    return set(words(parallel_config))


def unwrap_model(model: Any, *_: Any, **__: Any) -> Any:
    """Return the model, which the Trainer here never wraps."""
    return model


def get_available_reporting_integrations() -> list[str]:
    return [name for name, package in TRACKER_PACKAGES.items() if is_installed(package)]


def get_reporting_integration_callbacks(report_to: Iterable[str]) -> list[type]:
    if unknown := [name for name in report_to if name not in INTEGRATION_TO_CALLBACK]:
        raise UserError(f"{unknown[0]!r} is not a known tracker. Use {', '.join(INTEGRATION_TO_CALLBACK)}.")
    return [INTEGRATION_TO_CALLBACK[name] for name in report_to]


def _availability(package: str) -> Callable[[], bool]:
    return lambda: is_installed(package)


is_datasets_available, is_ray_available = _availability("datasets"), _availability("ray")
is_swanlab_available, is_visualdl_available = _availability("swanlab"), _availability("visualdl")
is_tensorboardX_available, is_wandb_available = _availability("tensorboardX"), _availability("wandb")


def add_end_docstrings(*docstr: str | None) -> Callable[[Documented], Documented]:
    def append(target: Documented) -> Documented:
        target.__doc__ = "".join(text or "" for text in (target.__doc__, *docstr))
        return target

    return append


def get_constant_schedule(learning_rate: float, last_epoch: int = -1) -> Any:
    return _after(last_epoch, get_scheduler("constant", learning_rate))


def get_constant_schedule_with_warmup(learning_rate: float, num_warmup_steps: int, last_epoch: int = -1) -> Any:
    return _after(last_epoch, get_scheduler("constant_with_warmup", learning_rate, num_warmup_steps))


def get_linear_schedule_with_warmup(
    learning_rate: float, num_warmup_steps: int, num_training_steps: int, last_epoch: int = -1
) -> Any:
    return _after(last_epoch, get_scheduler("linear", learning_rate, num_warmup_steps, num_training_steps))


def get_cosine_schedule_with_warmup(
    learning_rate: float,
    num_warmup_steps: int,
    num_training_steps: int,
    num_cycles: float = 0.5,
    last_epoch: int = -1,
    min_lr: float = 0.0,
) -> Any:
    steps = num_warmup_steps, num_training_steps
    return _after(last_epoch, get_scheduler("cosine", learning_rate, *steps, num_cycles, min_lr=min_lr))


def get_polynomial_decay_schedule_with_warmup(
    learning_rate: float,
    num_warmup_steps: int,
    num_training_steps: int,
    lr_end: float = 1e-7,
    power: float = 1.0,
    last_epoch: int = -1,
) -> Any:
    steps = num_warmup_steps, num_training_steps
    return _after(last_epoch, get_scheduler("polynomial", learning_rate, *steps, lr_end=lr_end, power=power))


def _after(last_epoch: int, schedule: Any) -> Any:
    schedule.step(last_epoch + 1)
    return schedule
