"""The flat `TrainingArguments`, and the view of the job's processes that it gives."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from paddletrainer.arguments import rules
from paddletrainer.arguments.enums import ShardingOption
from paddletrainer.arguments.findings import note_invalid, reject
from paddletrainer.arguments.names import own_name
from paddletrainer.arguments.secrets import plain
from paddletrainer.arguments.settings import Settings
from paddletrainer.arguments.topics.checkpoints import CheckpointArguments
from paddletrainer.arguments.topics.monitoring import EvaluationArguments, LoggingArguments
from paddletrainer.arguments.topics.optimization import OptimizerArguments, PrecisionArguments
from paddletrainer.arguments.topics.order import PositionalOrder
from paddletrainer.arguments.topics.paddleformers import FormersTrainingArguments
from paddletrainer.arguments.topics.parallel import ParallelArguments
from paddletrainer.arguments.topics.run import DataArguments, RunArguments
from paddletrainer.arguments.topics.unsupported import UnsupportedArguments
from paddletrainer.arguments.values import words
from paddletrainer.backend import devices, runtime
from paddletrainer.distributed.layout import Launch, Layout, launched
from paddletrainer.errors import UserError
from paddletrainer.monitoring import messages
from paddletrainer.monitoring.messages import begin_run

_STAGES = {ShardingOption.SHARD_OP: 1, ShardingOption.SHARD_GRAD_OP: 2, ShardingOption.FULL_SHARD: 3}
_planned_processes: ContextVar[int | None] = ContextVar("planned_processes", default=None)


@contextmanager
def planning(processes: int) -> Iterator[None]:
    """Build arguments as the first of `processes` processes would, without Paddle and without starting anything.

    An unset `device` stays None.
    """
    token = _planned_processes.set(processes)
    try:
        yield
    finally:
        _planned_processes.reset(token)


def process_count() -> int:
    """Return the number of processes that arguments would be built for now."""
    return _planned_processes.get() or launched().processes


@dataclass
class TrainingArguments(
    Settings,
    RunArguments,
    DataArguments,
    OptimizerArguments,
    PrecisionArguments,
    ParallelArguments,
    EvaluationArguments,
    LoggingArguments,
    CheckpointArguments,
    UnsupportedArguments,
    FormersTrainingArguments,
    PositionalOrder,
):
    """The settings of a run. Building them selects the device and, under a launcher, connects the processes.

    So all processes build them, and do so before they build the model.
    """

    def __post_init__(self) -> None:
        begin_run()
        planned = _planned_processes.get()
        self._launch = Launch(planned, local_processes=planned) if planned else launched()
        self._is_planned = planned is not None
        if self.output_signal_dir == self.output_dir:
            self.output_signal_dir = None
        super().__post_init__()
        self.output_signal_dir = self.output_signal_dir or self.output_dir
        if not self._is_planned:
            self._start()

    def fill_in(self) -> None:
        rules.fill_in(self)

    def find_problems(self) -> Iterator[str]:
        yield from rules.find_problems(self)
        try:
            layout = self._plan_layout()
        except UserError as error:
            yield str(error)
            note_invalid("layout")
            layout = Layout(data=self._launch.processes)
        self._apply_layout(layout)

    def _plan_layout(self) -> Layout:
        layout = Layout.plan(
            self._launch.processes,
            sharding_stage=max((_STAGES.get(option, 0) for option in self.sharding), default=0),
            sharding=max(self.sharding_parallel_degree, self.sharding_degree),
            tensor=self.tensor_parallel_degree,
            pipeline=self.pipeline_parallel_degree,
            virtual_stages=self.virtual_pp_degree,
            sequence_parallel=self.sequence_parallel,
            order=self.hybrid_parallel_topo_order,
            context=self.context_parallel_degree,
            expert=self.expert_parallel_degree,
        )
        is_unset = self.use_expert_parallel and self.expert_parallel_degree < 1
        return replace(layout, expert=layout.replicas) if is_unset else layout

    def _apply_layout(self, layout: Layout) -> None:
        """Make the fields say what runs. Outside a hybrid run the degrees read -1, as scripts expect."""
        self.layout = layout
        self.use_hybrid_parallel = not layout.is_data_parallel
        if layout.expert == 1 and self.use_expert_parallel:
            rules.switch_off(self, "use_expert_parallel", "when the expert parallel degree is 1")
        self.use_expert_parallel = layout.expert > 1
        self.data_parallel_degree = layout.data
        degrees = {axis: getattr(layout, axis) for axis in ("sharding", "context", "tensor", "pipeline", "expert")}
        for axis, degree in (degrees | {"sep": 1, "expert_tensor": 1}).items():
            setattr(self, f"{axis}_parallel_degree", degree if self.use_hybrid_parallel else -1)
        self.sharding = self.sharding if layout.sharding_stage else []
        self.sequence_parallel = layout.sequence_parallel
        self.virtual_pp_degree = layout.virtual_stages
        self.local_rank = self._launch.local_rank if layout.processes > 1 else -1
        if self.distributed_dataloader and layout.processes == layout.replicas:
            rules.switch_off(self, "distributed_dataloader", "without tensor, pipeline or context parallel")

    def _start(self) -> None:
        try:
            self.device = runtime.select_device(self.device)
        except UserError as error:
            reject([str(error)])
            return
        if self.full_determinism:
            runtime.set_deterministic()
        from paddletrainer.distributed import topology
        from paddletrainer.distributed.watchdog import rank as watchdog

        topology.start(self.layout)
        watchdog.set_timeout(self.ddp_timeout)

    def _group(self, axis: str) -> Any:
        """Return this process's group on an axis, or None if no other process has been started."""
        if self._is_planned or self.world_size == 1:
            return None
        from paddletrainer.distributed import topology

        return getattr(topology.of_layout(self.layout), axis)

    def _rank(self, axis: str) -> int:
        group = self._group(axis)
        return 0 if group is None else group.rank

    def _name_suffix(self, **axes: str) -> str | None:
        parts = [f"{tag}{self._rank(axis):02d}" for tag, axis in axes.items() if getattr(self.layout, axis) > 1]
        parts += [f"moe{self._rank('experts'):02d}"] if self.layout.expert > 1 else []
        return "_".join(parts) if self.use_hybrid_parallel else None

    @property
    def world_size(self) -> int:
        return self._launch.processes

    @property
    def process_index(self) -> int:
        return self._launch.rank

    @property
    def local_process_index(self) -> int:
        return self._launch.local_rank

    @property
    def data_parallel_rank(self) -> int:
        return self._rank("data")

    @property
    def sharding_parallel_rank(self) -> int:
        return self._rank("sharding")

    @property
    def tensor_parallel_rank(self) -> int:
        return self._rank("tensor")

    @property
    def pipeline_parallel_rank(self) -> int:
        return self._rank("pipeline")

    @property
    def context_parallel_rank(self) -> int:
        return self._rank("context")

    @property
    def expert_parallel_rank(self) -> int:
        return self._rank("experts")

    @property
    def dataset_world_size(self) -> int:
        """Return the number of data ranks, which are the sets of processes that read different rows."""
        return self.layout.replicas

    @property
    def dataset_rank(self) -> int:
        return self.data_parallel_rank * self.layout.sharding + self.sharding_parallel_rank

    @property
    def logical_process_index(self) -> int:
        """Return the rank in the order data, sharding, pipeline, context, tensor, whatever the layout's order is."""
        stage = self.dataset_rank * self.layout.pipeline + self.pipeline_parallel_rank
        return (stage * self.layout.context + self._rank("context")) * self.layout.tensor + self.tensor_parallel_rank

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size

    @property
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size

    @property
    def current_device(self) -> str:
        return devices.current_device()

    @property
    def should_log(self) -> bool:
        return (self.local_process_index if self.log_on_each_node else self.process_index) == 0

    @property
    def should_save(self) -> bool:
        return (self.local_process_index if self.save_on_each_node else self.process_index) == 0

    @property
    def should_save_model_state(self) -> bool:
        """In a hybrid run, this is true on one process for each `weight_name_suffix`."""
        distinct = math.lcm(self.layout.tensor, self.layout.expert)
        return self._rank("stage") < distinct if self.use_hybrid_parallel else self.should_save

    @property
    def should_load_dataset(self) -> bool:
        return not self.distributed_dataloader or self._rank("model") == 0

    @property
    def saves_in_background(self) -> bool:
        return self.use_async_save or "async_save" in words(self.unified_checkpoint_config)

    @property
    def weight_name_suffix(self) -> str | None:
        return self._name_suffix(tp="tensor", pp="pipeline")

    @property
    def optimizer_name_suffix(self) -> str | None:
        return self._name_suffix(tp="tensor", pp="pipeline", shard="sharding")

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """Run the block on the first process, of each machine if `local`, and only then on the others."""
        world = self._group("world")
        is_first = (self.local_process_index if local else self.process_index) == 0
        if world is not None and not is_first:
            messages.logger.debug("Waiting for the first process: %s", desc)
            world.barrier()
        try:
            yield
        finally:
            if world is not None and is_first:
                world.barrier()

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """Return the number of warmup steps that the schedule uses in a run of this length."""
        return self.warmup_steps if self.warmup_steps > 0 else int(self.warmup_ratio * num_training_steps)

    def to_sanitized_dict(self) -> dict[str, bool | int | float | str]:
        """Return `to_dict`, the batch sizes and the flattened run record, in the four types that trackers accept."""
        values = self.to_dict()
        record = values.pop("run_record") or {}
        values |= {"train_batch_size": self.train_batch_size, "eval_batch_size": self.eval_batch_size}
        for part, content in record.items():
            identity = {f"{part}.{name}": value for name, value in content["identity"].items()}
            values = content["settings"] | identity | values
        return {name: value if isinstance(value, int | float | str) else str(value) for name, value in values.items()}

    def print_config(self, args: Any = None, key: str = "") -> None:
        """Log the attributes of `args`, or these arguments, under the title `key`. Secrets are masked."""
        values = self.to_dict() if args is None else plain(vars(args))
        lines = [f"  {name}: {value}" for name, value in sorted(values.items()) if not name.startswith("_")]
        messages.notice("\n".join([f"{key or 'Training'} Configuration Arguments", *lines]))

    if not TYPE_CHECKING:  # or a type checker would let any misspelt attribute pass

        def __getattr__(self, name: str) -> Any:
            """Look up a field by its name in PaddleFormers."""
            return object.__getattribute__(self, own_name(name, vars(self)) or name)
