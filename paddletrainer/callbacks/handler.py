"""Calls the callbacks."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from paddletrainer.arguments import TrainingArguments
from paddletrainer.callbacks.base import TrainerCallback
from paddletrainer.callbacks.flow import DefaultFlowCallback
from paddletrainer.distributed.watchdog import rank as watchdog
from paddletrainer.monitoring.messages import logger
from paddletrainer.state import TrainerControl, TrainerState


def _event(name: str, keyword: str | None = None, clears: tuple[str, ...] = ()) -> Any:
    """Make a method that clears some flags and passes the event on. Its `keyword` may be given by position."""

    def fire(
        self: "CallbackHandler",
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        value: Any = None,
        **kwargs: Any,
    ) -> TrainerControl:
        for flag in clears:
            setattr(control, flag, False)
        if keyword:
            kwargs.setdefault(keyword, value)
        return self.call_event(name, args, state, control, **kwargs)

    return fire


class CallbackHandler(TrainerCallback):
    """Passes each event to `callbacks`, in order."""

    def __init__(
        self,
        callbacks: Iterable[Any],
        model: Any,
        tokenizer: Any,
        optimizer: Any,
        lr_scheduler: Any,
    ) -> None:
        self.callbacks: list[Any] = []
        #: The Trainer's own bookkeeping. Scripts index `callbacks`, so it is kept apart.
        self.internal: list[Any] = []
        for callback in callbacks:
            self.add_callback(callback)
        self.model, self.tokenizer, self.optimizer, self.lr_scheduler = model, tokenizer, optimizer, lr_scheduler
        self.train_dataloader: Any = None
        self.eval_dataloader: Any = None
        self.grad_sampler: Any = None
        self.engine: Any = None
        #: The Trainer's scope. It is entered around the callbacks, which may build other arguments or another Trainer.
        self.scope: AbstractContextManager[None] = nullcontext()

    @property
    def all_callbacks(self) -> list[Any]:
        """`internal` follows the flow callback, so that one which a script puts first can add to the logs' file."""
        flows = (place for place, each in enumerate(self.callbacks, 1) if isinstance(each, DefaultFlowCallback))
        place = next(flows, 0)
        return [*self.callbacks[:place], *self.internal, *self.callbacks[place:]]

    @property
    def callback_list(self) -> str:
        """The class names of `callbacks`, one on each line."""
        return "\n".join(type(callback).__name__ for callback in self.callbacks)

    def add_callback(self, callback: Any) -> None:
        added = callback() if isinstance(callback, type) else callback
        if any(type(held) is type(added) for held in self.callbacks):
            logger.warning(f"There is already a callback of {type(added)}. Both will get every event.")
        self.callbacks.append(added)

    def pop_callback(self, callback: Any) -> Any:
        """Remove and return the callback, or the first of that class. Return None if there is none."""
        for callbacks in (self.callbacks, self.internal):
            for index, held in enumerate(callbacks):
                if isinstance(held, callback) if isinstance(callback, type) else held is callback:
                    return callbacks.pop(index)
        return None

    def remove_callback(self, callback: Any) -> None:
        self.pop_callback(callback)

    on_init_end = _event("on_init_end")
    on_train_begin = _event("on_train_begin", clears=("should_training_stop",))
    on_epoch_begin = _event("on_epoch_begin", clears=("should_epoch_stop",))
    on_load_data_end = _event("on_load_data_end", "inputs")
    on_step_begin = _event("on_step_begin", clears=("should_log", "should_evaluate", "should_save"))
    on_substep_end = _event("on_substep_end")
    on_optimizer_begin = _event("on_optimizer_begin", "scaler")
    on_optimizer_end = _event("on_optimizer_end", "scaler")
    on_step_end = _event("on_step_end")
    on_log = _event("on_log", "logs", clears=("should_log",))
    on_prediction_step = _event("on_prediction_step")
    on_evaluate = _event("on_evaluate", "metrics", clears=("should_evaluate",))
    on_save = _event("on_save", clears=("should_save",))
    on_epoch_end = _event("on_epoch_end")
    on_train_end = _event("on_train_end")

    def call_event(
        self, event: str, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl:
        watchdog.note_event(event, getattr(state, "global_step", 0))
        if not (hooks := self._hooks(event)):
            return control
        keywords = {
            "model": self.model,
            "tokenizer": self.tokenizer,
            "optimizer": self.optimizer,
            "lr_scheduler": self.lr_scheduler,
            "train_dataloader": self.train_dataloader,
            "eval_dataloader": self.eval_dataloader,
            "grad_sampler": self.grad_sampler,
            "engine": self.engine,
            **kwargs,
        }
        with self.scope:
            for hook in hooks:
                if (result := hook(args, state, control, **keywords)) is not None:
                    control = result
        return control

    def training_logs(self, engine: Any) -> dict[str, Any]:
        return {key: value for hook in self._hooks("training_logs") for key, value in hook(engine).items()}

    @contextmanager
    def while_evaluating(self, engine: Any) -> Iterator[None]:
        with ExitStack() as blocks:
            for hook in self._hooks("while_evaluating"):
                blocks.enter_context(hook(engine))
            yield

    def _hooks(self, name: str) -> list[Any]:
        """Return the callbacks' overrides of this hook. One that derives from PaddleNLP's class may lack the hook."""
        default = getattr(TrainerCallback, name, None)
        return [
            hook
            for callback in self.all_callbacks
            if (hook := getattr(callback, name, None)) and getattr(hook, "__func__", hook) is not default
        ]
