"""Every random generator of a process: seeding them, and putting them back as they were."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.distributed.fleet.layers.mpu.random import MODEL_PARALLEL_RNG, get_rng_state_tracker

from paddletrainer.distributed import topology

__all__ = ["RandomState", "capture", "local_dropout", "preserved", "restore", "set_seed"]


def set_seed(seed: int = 1234, topo: Any = None) -> None:
    """Seed Python, NumPy, Paddle and fleet's named streams.

    Python and NumPy get the same seed everywhere, so that processes which must read the same rows do. Paddle's
    generator and the stream `global_seed` agree within a tensor group and differ between groups, and the first
    group's generator is that of a single process. `local_seed` and `model_parallel_rng` differ on every process.
    `topo` is PaddleNLP's parameter; the layout comes from the training arguments.
    """
    here = topology.current()
    group = here.replicas.rank * here.pipeline.size + here.pipeline.rank
    random.seed(seed)
    np.random.seed(seed)
    tracker = get_rng_state_tracker()
    tracker.reset()
    tracker.add("global_seed", _derived(seed, 1, group))
    tracker.add("local_seed", _derived(seed, 2, here.world.rank))
    tracker.add(MODEL_PARALLEL_RNG, _derived(seed, 3, here.world.rank))
    paddle.seed(_derived(seed, 0, group) if group else seed)


def _derived(seed: int, stream: int, position: int) -> int:
    """Hashed, not added: with seed + rank, runs of neighbouring seeds would share their masks."""
    return int(np.random.SeedSequence([seed, stream, position]).generate_state(1, np.uint64)[0] >> np.uint64(1))


def local_dropout() -> contextlib.AbstractContextManager[None]:
    """Draws inside differ by tensor rank, as they must for activations that are split over that group."""
    if topology.current().tensor.size == 1:
        return contextlib.nullcontext()
    return get_rng_state_tracker().rng_state(MODEL_PARALLEL_RNG)


@dataclass(frozen=True)
class RandomState:
    """The state of this process's generators. `paddle` has one entry per device kind and per named stream."""

    python: tuple[Any, ...]
    numpy: tuple[Any, ...]
    paddle: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """The state as values that JSON can hold."""
        version, words, gauss = self.python
        kind, keys, *rest = self.numpy
        return {
            "python": [version, list(words), gauss],
            "numpy": [kind, keys.tolist(), *rest],
            "paddle": {name: _generator_to_list(state) for name, state in self.paddle.items()},
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RandomState":
        version, words, gauss = stored["python"]
        kind, keys, *rest = stored["numpy"]
        return cls(
            python=(version, tuple(words), gauss),
            numpy=(kind, np.array(keys, np.uint32), *rest),
            paddle={name: _generator_from_list(state) for name, state in stored["paddle"].items()},
        )


def capture() -> RandomState:
    states = {name: generator.get_state() for name, generator in _generators()}
    return RandomState(random.getstate(), tuple(np.random.get_state()), states)


def restore(state: RandomState) -> None:
    """Generators that `state` does not know, such as those of another kind of device, are left as they are."""
    random.setstate(state.python)
    np.random.set_state(state.numpy)
    for name, generator in _generators():
        if name in state.paddle:
            generator.set_state(state.paddle[name])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Whatever is drawn inside leaves no trace."""
    state = capture()
    try:
        yield
    finally:
        restore(state)


def _generators() -> Iterator[tuple[str, Any]]:
    """Paddle's generators by name. A named stream is a state of the device's generator, selected while yielded."""
    kind, _, card = paddle.get_device().partition(":")
    generator = core.default_cpu_generator()
    yield "cpu", generator
    if kind == "gpu":
        generator = core.default_cuda_generator(int(card))
        yield kind, generator
    selected = generator.get_state_index()
    try:
        for name, indices in get_rng_state_tracker().states_.items():
            generator.set_state_index(indices[int(card or 0)])
            yield f"{kind}/{name}", generator
    finally:
        generator.set_state_index(selected)


def _generator_to_list(state: Any) -> list[Any]:
    device, seed, offset, engine = state.__getstate__()
    return [device, seed, offset, bytes(engine).decode("ascii")]


def _generator_from_list(stored: list[Any]) -> Any:
    device, seed, offset, engine = stored
    state = core.GeneratorState.__new__(core.GeneratorState)
    state.__setstate__((device, seed, offset, list(engine.encode("ascii"))))
    return state
