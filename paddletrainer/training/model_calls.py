"""How training, evaluation and the gradient sampler call the model: always through the Trainer's own methods."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import paddle

from paddletrainer.engine import StepFunctions
from paddletrainer.errors import UserError
from paddletrainer.training import objective
from paddletrainer.training.interface import TrainerInterface
from paddletrainer.training.overrides import takes
from paddletrainer.training.protocols import SupportsLossCount, SupportsTrainingInputs, offers


def step_functions(trainer: TrainerInterface) -> StepFunctions:
    """Return the functions through which the engine runs a micro-batch."""
    wants_position, for_loss = takes(trainer.training_step, "step_control"), loss_only_inputs(trainer)

    def train(inputs: Any, position: int) -> paddle.Tensor:
        keywords = {"step_control": position} if wants_position else {}
        return objective.step_loss(trainer.training_step(trainer.model_wrapped, for_loss(inputs), **keywords))

    def loss(inputs: Any) -> paddle.Tensor:
        inputs = trainer.loop_internals.prepare_inputs(for_loss(inputs))
        with trainer.autocast_smart_context_manager():
            return objective.scalar_loss(trainer.compute_loss(trainer.model_wrapped, inputs))

    def forward(inputs: Any) -> Any:
        inputs = trainer.loop_internals.prepare_inputs(for_loss(inputs))
        with trainer.autocast_smart_context_manager():
            return call_model(trainer, trainer.model_wrapped, inputs)[0]

    overridden = trainer.loop_internals.overridden()
    return StepFunctions(train, loss, overridden, None if "compute_loss" in overridden else forward)


def call_model(trainer: TrainerInterface, model: paddle.nn.Layer, inputs: Any) -> tuple[Any, Any]:
    """Return the model's outputs, and the labels that were kept back for the criterion."""
    if not isinstance(inputs, Mapping):
        raise UserError(
            f"A batch must be a dict of the model's arguments, not a {type(inputs).__name__}. "
            "Make the rows dicts, or override compute_loss."
        )
    inputs = dict(inputs)
    labels = None if trainer.criterion is None else objective.take_labels(inputs, trainer.args.label_names)
    return model(**inputs), labels


def loss_only_inputs(trainer: TrainerInterface) -> Callable[[Any], Any]:
    """Return a function that asks the model for its loss alone, unless the user's code may read other outputs."""
    overrides = {"compute_loss", "training_step", "prediction_step"} & trainer.loop_internals.overridden()
    if overrides or trainer.criterion is not None or not offers(trainer.model, SupportsTrainingInputs):
        return lambda inputs: inputs
    return trainer.model.training_inputs


def item_counter(trainer: TrainerInterface, weighting: str) -> Callable[[Any], float]:
    """Return a function that counts what a batch's mean loss averages over."""
    counters = [each for each in (trainer.criterion, trainer.model) if offers(each, SupportsLossCount)]
    return lambda inputs: objective.count_loss_items(inputs, weighting, trainer.label_names, counters)


@contextmanager
def temporary_mode(trainer: TrainerInterface, model: paddle.nn.Layer, training: bool) -> Iterator[None]:
    """Switch the model's mode and hide training's `past_index` output. Afterwards, restore each layer's mode."""
    modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
    past = trainer.loop_internals.swap_past(None)
    model.train() if training else model.eval()
    try:
        yield
    finally:
        trainer.loop_internals.swap_past(past)
        model.train() if modes[0][1] else model.eval()
        for layer, was_training in modes:
            layer.training = was_training
