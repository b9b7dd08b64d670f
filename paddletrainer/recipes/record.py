"""What a recipe adds to the Trainer's record of a run: the model, the data and all their settings."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from paddletrainer.arguments import Settings
from paddletrainer.checkpoint.manifest import DamagedError
from paddletrainer.checkpoint.record import ADAPTER, LOSS, MODEL, RecordPart, RunRecord
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.errors import UserError
from paddletrainer.models.weights import hub
from paddletrainer.models.weights.fingerprint import fingerprint
from paddletrainer.recipes.starting_model import StartingModel

if TYPE_CHECKING:
    from paddletrainer.trainer import Trainer

# The settings of a config that change what given weights compute.
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_ARCHITECTURE = ("model_type", *_SIZES, "activation", "norm_eps")
DIGEST_LENGTH = 16


def attach_record(trainer: "Trainer", start: StartingModel, parts: dict[str, RecordPart]) -> None:
    """Give the Trainer the run's record. A resume that must be refused stops here, before DPO scores its pairs."""
    from paddletrainer.checkpoint import changes
    from paddletrainer.checkpoint.agreement import together

    # A loss with a record of its own, such as DPO's, may depend on the starting model for the whole run.
    args, output, needs_start = trainer.args, start.output, LOSS in parts and not trainer.model.config.classifier
    model, adapter = _model(trainer.model, start, needs_start), _adapter(trainer.model, start, needs_start)
    known = RunRecord({MODEL: model, ADAPTER: adapter} | parts)
    record = trainer.loop_internals.describe_run(known)
    # The Trainer skips or reports a damaged checkpoint.
    with together(trainer.engine.topology.world), suppress(DamagedError):
        if args.do_train and (checkpoint := output.checkpoint):
            changes.refuse_changes(record.changes_since(changes.stored_record(checkpoint)), record, args, checkpoint)
    if (run := output.unevaluated_run) and (
        changed := record.changes_since(RunRecord.from_dict(run.args.get("run_record") or {}))
    ):
        raise UserError(
            f"output_dir is {args.output_dir!r}, which holds the finished model of another run: "
            f"{'; '.join(changed[0].details)}. Name another, or set overwrite_output_dir."
        )


def data_settings(data: Settings, start: StartingModel, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Return the settings that can explain why the tokens of a run have changed."""
    template = tokenizer.chat_template if tokenizer else None
    return data.to_dict() | {
        "tokenizer_name_or_path": start.source.to_dict()["tokenizer_name_or_path"],
        "tokenizer_digest": tokenizer.fingerprint()[:DIGEST_LENGTH] if tokenizer else None,
        "chat_template_digest": digest(template) if template else None,
    }


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def _model(model: Any, start: StartingModel, needs_start: bool) -> RecordPart:
    config, settings = model.config, start.source.to_dict()
    needs_start = needs_start or model.lora_config is not None  # A checkpoint of an adapter lacks the base.
    identity = {name: getattr(config, name) for name in _ARCHITECTURE}
    identity |= {f"rope_{name}": value for name, value in asdict(config.rope).items()} if config.rope else {}
    identity["sliding_windows"] = {str(layer): window for layer, window in enumerate(config.windows) if window}
    if not start.loads_weights:
        identity["weights"] = f"random, from seed {start.output.args.seed}" if needs_start else "random"
    # Users of other trainers name the checkpoint that they resume as the model too.
    elif needs_start or not (start.is_object or start.output.is_resumed(start.source.model_name_or_path)):
        identity["weights"] = model.weights_fingerprint
    if start.loads_weights and not start.is_object and not hub.is_folder(start.origin.base):
        settings["commit"] = start.origin.base_folder(weights=True).name  # The hub's cache names a folder so.
    return RecordPart(identity, settings)


def _adapter(model: Any, start: StartingModel, needs_start: bool) -> RecordPart:
    identity: dict[str, Any] = {"lora": model.lora_config is not None}
    is_resumed = start.is_object or start.output.is_resumed(start.lora.lora_path or start.source.model_name_or_path)
    if model.lora_config and (needs_start or not is_resumed):
        stored = start.read_adapter(model.config)
        identity |= {"rank": model.lora_config.r, "starting_adapter": fingerprint(stored.tensors) if stored else None}
        # A resume would load the modules that are no longer named, and leave them frozen.
        identity |= {"saved_modules": model.lora_config.saved_modules(model.config)}
    return RecordPart(identity, start.lora.to_dict())
