"""Acts when a module is imported. The package loads this at once, so it needs only the standard library."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

LIBRARIES = {"paddlenlp": "PaddleNLP's", "paddleformers": "PaddleFormers'"}
_OWN_CHECKPOINTS = "The Trainer here has one checkpoint format, which resumes on every layout."
_ABSENT_MODULES = {
    "paddletrainer.auto_trainer": "Auto parallel is not built. Use Trainer with the parallel degrees.",
    "paddletrainer.auto_training_args": "Auto parallel is not built. Use TrainingArguments with the parallel degrees.",
    "paddletrainer.plugins.npu_plugin": "It tunes Paddle's optimizer for NPUs, and the Trainer here does not use it.",
    "paddletrainer.trainer_compress": "Train here, then compress the saved model with PaddleNLP.",
    "paddletrainer.unified_checkpoint": _OWN_CHECKPOINTS,
    "paddletrainer.utils.async_save": "Set use_async_save instead.",
    "paddletrainer.utils.ckpt_converter": _OWN_CHECKPOINTS,
    "paddletrainer.utils.offload_optimizer": "Set offload_optim instead.",
    "paddletrainer.utils.reshard": _OWN_CHECKPOINTS,
    "paddletrainer.utils.sharding_io": _OWN_CHECKPOINTS,
    "paddletrainer.utils.zero_cost_checkpoint": "Set use_async_save instead.",
}
_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def install() -> None:
    """Explain the submodules that are absent, and watch for a Trainer that is not ours."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):  # The package was reloaded.
        return
    sys.meta_path.insert(0, _Finder())
    for library in LIBRARIES:
        when_imported(f"{library}.trainer.trainer", _warn_of_trainers)


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module now, or else right after its import. This never imports it."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        _waiting.setdefault(name, []).append(action)


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name in _ABSENT_MODULES:
            raise ModuleNotFoundError(f"There is no {name}. {_ABSENT_MODULES[name]}")
        if name not in _waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._asking.remove(name)
        if spec and spec.loader:
            spec.loader = _ActingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _ActingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)  # A copy asks before it has `_loader`.

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in _waiting.pop(name, ()):
            action(sys.modules[name])


def _warn_of_trainers(module: ModuleType) -> None:
    """A changed import does not reach the classes that derive from the library's own Trainer."""
    home = getattr(getattr(module, "Trainer", None), "__module__", "")
    if not (library := LIBRARIES.get(home.removesuffix(".trainer.trainer"))):
        return  # A program has put a stand-in, or a module of ours, under that name.
    construct = module.Trainer.__init__

    @functools.wraps(construct)
    def warn_and_construct(trainer: Any, *args: Any, **kwargs: Any) -> None:
        importlib.import_module("paddletrainer.monitoring.messages").warn_once(
            f"This {type(trainer).__name__} runs on {library} own Trainer, and not on paddletrainer's. "
            "To move it over, add this line to the script's imports: import paddletrainer.takeover"
        )
        construct(trainer, *args, **kwargs)

    module.Trainer.__init__ = warn_and_construct
