"""The tensors that a forward pass changes by itself, such as the statistics of batch normalisation."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle

__all__ = ["preserved_running", "running_tensors"]

# Paddle's own layers keep theirs in frozen parameters.
_RUNNING_PARAMETERS = ("_mean", "_variance", "weight_u", "weight_v")


def running_tensors(model: paddle.nn.Layer, stored_only: bool) -> list[paddle.Tensor]:
    """The buffers, or just those of the state dict, and the parameters that serve as buffers."""
    found = []
    for layer in model.sublayers(include_self=True):
        left_out = layer._non_persistable_buffer_names_set if stored_only else ()
        found += [buffer for name, buffer in layer._buffers.items() if name not in left_out]
        found += [
            parameter
            for name, parameter in layer._parameters.items()
            if name in _RUNNING_PARAMETERS and getattr(parameter, "stop_gradient", False)
        ]
    return [tensor for tensor in found if tensor is not None and tensor._is_initialized()]


@contextmanager
def preserved_running(model: paddle.nn.Layer) -> Iterator[None]:
    """Passes inside leave no trace, whether a layer writes into its buffers or replaces them."""
    tables = [(layer._buffers, dict(layer._buffers)) for layer in model.sublayers(include_self=True)]
    copies = [(tensor, tensor.detach().clone()) for tensor in running_tensors(model, stored_only=False)]
    try:
        yield
    finally:
        for table, buffers in tables:
            table.update(buffers)
        for tensor, values in copies:
            tensor.set_value(values)
