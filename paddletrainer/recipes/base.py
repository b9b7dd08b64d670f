"""The model that a recipe starts from, as far as it can be known without Paddle and without its weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddletrainer.callbacks.trackers import tracker_problems
from paddletrainer.data.tokenizer import Tokenizer, has_tokenizer
from paddletrainer.data.tokenizer_files import read_chat_template
from paddletrainer.errors import UserError
from paddletrainer.models import AutoConfig, DecoderConfig, adapter, hub, shapes
from paddletrainer.recipes.arguments import LoRAArguments, ModelArguments, RecipeArguments

_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")


def read_config(model: ModelArguments, **overrides: Any) -> DecoderConfig:
    """The model's config, with the dropout that the arguments ask for."""
    asked = {name: getattr(model, name, None) for name in _DROPOUTS}
    dropouts = {name: rate for name, rate in asked.items() if rate is not None}
    return AutoConfig.from_pretrained(model.model_name_or_path, **dropouts, **overrides)


def read_tokenizer(model: ModelArguments, chat_template: str | None = None) -> Tokenizer | None:
    """The tokenizer that was named, or else the model's if it has one."""
    field = "tokenizer_name_or_path" if model.tokenizer_name_or_path else "model_name_or_path"
    folder = _resolve(getattr(model, field), field)
    if not model.tokenizer_name_or_path and not has_tokenizer(folder):
        base = adapter.base_of(folder)
        if base is None or not has_tokenizer(folder := hub.resolve(base, weights=False)):
            return None
    tokenizer = Tokenizer.from_pretrained(folder)
    if chat_template:
        tokenizer.chat_template = None if chat_template.lower() == "none" else _template_at(chat_template)
    return tokenizer


def check_run(
    config: DecoderConfig, model: ModelArguments, args: RecipeArguments, lora: LoRAArguments | None = None
) -> None:
    """Raise all that would otherwise stop the run only after the weights have loaded."""
    problems = [*shapes.layout_problems(config, args.layout), *tracker_problems(args), *_output_problems(model, args)]
    if problems:
        raise UserError("\n".join(problems))
    if lora and lora.lora_path:
        if adapter.base_of(hub.resolve(model.model_name_or_path, weights=False)):
            raise UserError("model_name_or_path and lora_path both name an adapter. Give the base model in the first.")
        _resolve(lora.lora_path, "lora_path")
        adapter.read_adapter(lora.lora_path, config)


def _resolve(name_or_folder: str, field: str) -> Path:
    """The hub's messages name the model's flag, which is not the one to mend here."""
    try:
        return hub.resolve(name_or_folder, weights=False)
    except UserError as error:
        raise UserError(str(error).replace("model_name_or_path", field)) from None


def _output_problems(model: ModelArguments, args: RecipeArguments) -> Iterator[str]:
    output = Path(args.output_dir)
    if output.exists() and not output.is_dir():
        yield f"output_dir is {args.output_dir!r}, which is a file. Name a folder."
    if args.do_train and output.resolve() == Path(model.model_name_or_path).expanduser().resolve():
        yield f"output_dir is {args.output_dir!r}, the model's own folder, which would be overwritten. Name another."


def _template_at(path: str) -> str:
    place = Path(path).expanduser()
    template = read_chat_template(place) if place.exists() else None
    if not template:
        raise UserError(
            f"chat_template is {path!r}, where there is no template. "
            "Give a .jinja or .json file, the folder of a chat model, or the word none."
        )
    return template
