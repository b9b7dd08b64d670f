"""The model that a command starts from. Only `StartingModel.load` needs Paddle."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from paddletrainer.backend import devices
from paddletrainer.callbacks.trackers import tracker_problems
from paddletrainer.checkpoint import names
from paddletrainer.checkpoint.folders import newest_first
from paddletrainer.checkpoint.manifest import is_checkpoint
from paddletrainer.data.tokenizer import has_tokenizer
from paddletrainer.data.tokenizer.files import read_chat_template
from paddletrainer.errors import UserError
from paddletrainer.io.json_file import read_json
from paddletrainer.models import DecoderConfig, LoRAConfig, lora
from paddletrainer.models.auto import build_random, load_pretrained
from paddletrainer.models.lora import adapter_files
from paddletrainer.models.lora.modules import check_not_quantized
from paddletrainer.models.lora.stored_adapter import Adapter
from paddletrainer.models.weights import adapter_labels, folder, shapes
from paddletrainer.monitoring.messages import notice, warn_once
from paddletrainer.recipes.final_model import newer_checkpoints
from paddletrainer.recipes.named_model import NamedModel
from paddletrainer.recipes.output import RunFolder

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM
    from paddletrainer.trainer import Trainer

_ANY_WEIGHTS = ("*.safetensors", "*.pdparams", "pytorch_model*.bin")


@dataclass
class StartingModel(NamedModel):
    """The model of a training run, before the Trainer loads any checkpoint into it."""

    output: RunFolder
    #: Whether a script has given the model as an object. Its weights may then be those of any step of the run.
    is_object = False

    @property
    def loads_weights(self) -> bool:
        """False if the run starts from random weights."""
        return getattr(self.source, "continue_training", True) and not self.output.args.autotuner_benchmark

    @property
    def has_stored_adapter(self) -> bool:
        return self._starts_from_adapter_folder()

    def read_adapter(self, config: DecoderConfig) -> Adapter | None:
        return super().read_adapter(config) if self.has_stored_adapter else None

    def check(self, config: DecoderConfig) -> None:
        """Raise the problems that would otherwise stop the run only after the weights have loaded."""
        args, given = self.output.args, (self.source.model_name_or_path, config.name_or_path, self.lora.lora_path)
        starts = {Path(name).expanduser().resolve() for name in given if name}
        problems = [
            *config.spec().layout_problems(args.layout),
            *tracker_problems(args),
            *self.output.problems(starts, saves_adapter=self.lora.lora or self.has_stored_adapter),
        ]
        if isinstance(named := args.resume_from_checkpoint, str) and named and not Path(named).expanduser().is_dir():
            problems.append(f"resume_from_checkpoint is {named!r}, which is no folder. Give a checkpoint, or true.")
        if problems:
            raise UserError("\n".join(problems))
        if adapter := self.planned_adapter(config):
            adapter.targets(config)
            check_not_quantized(adapter.saved_tensors(config), config, self.lora.quantization)

    def planned_adapter(self, config: DecoderConfig) -> LoRAConfig | None:
        """Return the settings of the adapter that `load` will give the model."""
        stored = self.read_adapter(config)
        adapter = stored.config if stored else self.lora.adapter_config() if self.lora.lora else None
        return adapter.with_tables(config) if adapter and self._new_ids else adapter

    def warnings(self) -> Iterator[str]:
        """Yield a warning for stored weights that the user may expect the run to start from, but that it ignores."""
        name = self.source.model_name_or_path
        for start in filter(None, (name, self.lora.lora_path)):
            if newer := newer_checkpoints(Path(start).expanduser()):
                yield f"The run starts from the final model in {start}, which is older than {newer[0]}."
        if not self.loads_weights and not self.output.checkpoint and _has_weights(name):
            cause = "continue_training is false. To start from those weights, set it to true"
            cause = "autotuner_benchmark is true" if self.output.args.autotuner_benchmark else cause
            yield f"The weights of {name} are ignored, and the run starts from random ones, because {cause}."

    def as_loaded(self, config: DecoderConfig) -> DecoderConfig:
        """Return the config that loading will give, judging by the weights that are on this machine."""
        with suppress(UserError):  # The weights may not be here yet, or only in part.
            if config.tie_word_embeddings and self.loads_weights and not self._stays_tied():
                base = folder.read_model(self.origin.base_folder(), self._as_stored(config))[0]
                config = base.with_vocab_size(config.vocab_size)
            if (adapter := self.read_adapter(config)) and adapter.unties:
                return config.replace(tie_word_embeddings=False)
        return config

    def load(self, config: DecoderConfig, may_defer: bool = False) -> "CausalLM":
        """Build this process's part of the model, with stored or random weights, and with an adapter if asked.

        With `may_defer`, sharding stage 3 leaves the base's weights to `load_shares`, so no rank holds all of them.
        """
        from paddletrainer.distributed import rng

        args, asked = self.output.args, self.lora
        rng.set_seed(args.seed)
        for warning in self.warnings():
            warn_once(warning)
        model = self._load_base(config, may_defer)
        model.plan_recompute(args.recompute_plan)
        if model.lora_config and self.is_object:
            notice("The model has an adapter already. Training goes on with that one, on its frozen base.")
        elif model.lora_config:
            notice(f"{self.source.model_name_or_path} is an adapter. It is put on its base, which stays frozen.")
        elif asked.lora_path:
            generation = model.config.generation  # The stop ids of this run replace those of the adapter.
            faster_b = None if asked.lora_plus_scale == 1 else asked.lora_plus_scale
            lora.load(model, asked.lora_path, faster_b, lora_dropout=asked.lora_dropout or None)
            model.config = replace(model.config, generation=generation)
        if model.lora_config and (ignored := _differing(asked.adapter_config(), model.lora_config, model.config)):
            warn_once(f"The adapter brings its own settings, so these have no effect: {', '.join(ignored)}.")
        if self._new_ids:
            model.resize_token_embeddings(config.vocab_size, new_token_ids=self._new_ids.values())
        if asked.lora and not model.lora_config:
            lora.attach(model, asked.adapter_config())
        if self._new_tokens:
            notice(self._new_tokens.describe(self._new_ids, model.lora_config, model.config))
        return model

    @staticmethod
    def load_shares(model: "CausalLM", trainer: "Trainer") -> None:
        """Load the weights that `load` has deferred, now that the Trainer knows this rank's share of them."""
        if model.deferred_weights is not None:
            model.load_deferred(trainer.engine.stored.weights().values())
            trainer.engine.stored.weights_changed()

    def _load_base(self, config: DecoderConfig, may_defer: bool) -> "CausalLM":
        args, asked = self.output.args, self.lora
        wanted = "bfloat16" if args.bf16 else "float16" if args.fp16 else None
        dtype = wanted if wanted and args.fp16_opt_level == "O2" and devices.autocasts_to(wanted) else "float32"
        # PiSSA and DoRA start from the weights.
        defer = may_defer and args.layout.sharding_stage == 3 and not (asked.pissa or asked.use_dora)
        if self.loads_weights:
            # The adapter in `lora_path` is loaded later, with its own learning rates.
            origin = replace(self.origin, adapter=None) if asked.lora_path else self.origin
            head_follows = bool(self.output.checkpoint) or adapter_labels.is_classifier(self.origin.adapter_folder())
            stored = self._as_stored(config)
            return load_pretrained(origin, stored, dtype, self._stays_tied(), defer, asked.quantization, head_follows)
        return build_random(config, dtype, defer, asked.quantization)

    def _starts_from_adapter_folder(self) -> bool:
        return bool(self.lora.lora_path) or (self.loads_weights and not self.is_object and self._names_adapter())

    def _as_stored(self, config: DecoderConfig) -> DecoderConfig:
        return config.with_vocab_size(self._base_config().vocab_size)

    def _stays_tied(self) -> bool:
        """Whether the run goes on from weights that were trained with the head tied to the embedding."""
        checkpoint = self.output.checkpoint
        for path in (checkpoint, *newest_first(checkpoint.parent)) if checkpoint else ():
            with suppress(UserError, KeyError):  # The Trainer reports a damaged checkpoint, and takes an earlier one.
                return _is_tied(path)
        return adapter_files.was_trained_tied(self.origin.adapter_folder(weights=True))

    def _tokenizer_folders(self) -> list[Path]:
        paths, checkpoint = super()._tokenizer_folders(), self.output.checkpoint
        if checkpoint and self.lora.lora_path and len(paths) > 1:
            # Earlier releases took the base's tokenizer for lora_path. Such a run goes on with the rows that it had.
            with suppress(UserError):
                trained, of_adapter, of_base = (read_chat_template(path) for path in (checkpoint, *paths))
                if has_tokenizer(checkpoint) and trained != of_adapter and trained == of_base:
                    return paths[1:]
        return paths


def _differing(asked: LoRAConfig, held: LoRAConfig, config: DecoderConfig) -> list[str]:
    """Return the settings that ask for something that a stored adapter does not have."""
    wishes = {
        "target_modules": asked.target_modules and asked.targets(config) != held.targets(config),
        "modules_to_save": not set(asked.saved_modules(config)) <= set(held.saved_modules(config)),
        "lora_dropout": asked.lora_dropout not in (0, held.lora_dropout),
        "use_dora": asked.use_dora and not held.use_dora,
    }
    return [name for name, differs in wishes.items() if differs]


def _has_weights(name: str) -> bool:
    path = Path(name).expanduser()
    return any(any(path.glob(pattern)) for pattern in _ANY_WEIGHTS) if path.is_dir() else not path.is_file()


def _is_tied(path: Path) -> bool:
    if (path / "config.json").is_file():
        return read_json(path / "config.json").get("tie_word_embeddings") is not False
    if not is_checkpoint(path):
        return adapter_files.was_trained_tied(path)
    # An adapter has no config, but its optimizer lists the frozen weights of the base too.
    run = read_json(path / names.RUN)
    held = {name for group in (run["optimizer"] or {}).get("parameters", ()) for name in group}
    return shapes.HEAD not in held if shapes.EMBEDDING in held else shapes.HEAD in run["tied"]
