"""Makes the `save_pretrained` of a split model write what one process would write."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import paddle

from paddletrainer.checkpoint.foreign import adapters
from paddletrainer.distributed import rng

_CONFIGS = ("config", "lora_config", "lokr_config", "vera_config", "prefix_config")
_ONE_PROCESS = {"tensor_parallel_degree": 1, "tensor_model_parallel_size": 1, "tensor_parallel_rank": 0}


def is_paddleformers(model: Any) -> bool:
    """Return whether the model is PaddleFormers'. It saves its `sharded_state_dict` in Hugging Face's layout."""
    return any(kind.__module__.startswith("paddleformers.") for kind in type(model).__mro__)


@contextmanager
def one_process_configs(model: Any) -> Iterator[None]:
    """Take the tensor degree out of the model's configs, or `from_pretrained` would need as many processes."""
    with ExitStack() as changes:
        for config in (getattr(owner, name, None) for owner in _with_base(model) for name in _CONFIGS):
            for name, single in _ONE_PROCESS.items():
                if isinstance(value := getattr(config, name, None), int) and value > single:
                    changes.callback(setattr, config, name, value)
                    setattr(config, name, single)
        yield


def save_whole(model: Any, folder: Path, tensors: Mapping[str, paddle.Tensor]) -> None:
    """Save whole `tensors` in place of the model's own, on this rank alone. An adapter's have its file's names."""
    with one_process_configs(model), patch.object(paddle.distributed, "get_world_size", lambda group=None: 1):
        if adapters.is_prefix_model(model):
            _save_prefix(model, folder, tensors)
        elif is_paddleformers(model) or adapters.is_adapter(model):  # These ignore a state_dict.
            with _reporting(model, tensors):
                model.save_pretrained(str(folder))
        else:
            model.save_pretrained(str(folder), state_dict=dict(tensors))


def _save_prefix(model: Any, folder: Path, tensors: Mapping[str, paddle.Tensor]) -> None:
    """Its files also hold the encoder's output, so a second wrapper with a whole encoder writes them."""
    random_state, frozen = rng.capture(), [(each, each.stop_gradient) for each in model.parameters()]
    try:
        whole = type(model)(model.model, model.prefix_config, model.postprocess_past_key_value)
        whole.prefix_encoder.to(dtype=next(iter(tensors.values())).dtype).set_state_dict(dict(tensors))
        whole.prefix_dropout.eval()
        whole.save_pretrained(str(folder))
    finally:
        rng.restore(random_state)
        for parameter, was_frozen in frozen:
            parameter.stop_gradient = was_frozen


@contextmanager
def _reporting(model: Any, tensors: Mapping[str, paddle.Tensor]) -> Iterator[None]:
    """Let the methods through which `save_pretrained` reads the weights return `tensors`."""
    methods = {
        "get_trainable_state_dict": lambda *_, **__: dict(tensors),
        "sharded_state_dict": lambda *_, **__: {name: _as_only_shard(name, tensors[name]) for name in tensors},
    }
    with ExitStack() as changes:
        for owner in _with_base(model):
            changes.enter_context(patch.dict(vars(owner), methods))
        yield


def _as_only_shard(name: str, tensor: paddle.Tensor) -> Any:
    shape = tuple(tensor.shape)
    return paddle.distributed.ShardedWeight(name, tensor, shape, shape, (0,) * len(shape))


def _with_base(model: Any) -> list[Any]:
    return [model, model.model] if adapters.is_adapter(model) else [model]
