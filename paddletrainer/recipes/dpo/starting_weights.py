"""A copy in host memory of the weights that a run trains, as they were before it began."""

from collections.abc import Iterator
from contextlib import contextmanager

from paddletrainer.checkpoint.transfer import model_weights
from paddletrainer.engine import Engine
from paddletrainer.errors import UserError
from paddletrainer.io import tensor_file


class StartingWeights:
    """Each rank keeps its own share. Under LoRA, that is a share of the adapter alone."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._kept = {name: tensor_file.to_host(held.tensor) for name, held in model_weights(engine).items()}

    @contextmanager
    def applied(self, loads_others: bool = False) -> Iterator[None]:
        """Give the model these weights inside the block. Every rank must enter it.

        The master weights are left alone, so training goes on to the bit, unless the block `loads_others`.
        """
        live = {name: held.tensor for name, held in model_weights(self._engine).items() if held.tensor.size}
        if not live.keys() <= self._kept.keys():
            raise UserError(
                "The model's adapter was merged or attached after the Trainer was built, so the model cannot serve as "
                "its own reference any more. Build a new DPOTrainer."
            )
        current = {name: tensor_file.to_host(tensor) for name, tensor in live.items()}
        try:
            for name, tensor in live.items():
                tensor_file.assign(tensor, self._kept[name])
            yield
        finally:
            for name, held in model_weights(self._engine).items():
                if name in current:
                    tensor_file.assign(held.tensor, current[name])
            if loads_others:
                self._engine.stored.weights_changed()
