"""Turns what a script gives to a Trainer such as `SFTTrainer` into the recipe that its command would run."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from paddletrainer.arguments import IntervalStrategy
from paddletrainer.errors import UserError
from paddletrainer.models import LoRAConfig
from paddletrainer.models.decoder_model import DecoderModel
from paddletrainer.monitoring.messages import notice
from paddletrainer.recipes.arguments import LoRAArguments, ModelArguments, RowArguments
from paddletrainer.recipes.scripting.flat_config import as_groups
from paddletrainer.recipes.scripting.given_model import GivenModel, GivenTokenizer, as_tokenizer
from paddletrainer.recipes.scripting.script_folder import overwriting_decided
from paddletrainer.recipes.tuning import TuningRecipe

# The parameters that the Trainers of TRL and PaddleNLP have, and ours do not.
_CURES = {
    "formatting_func": "Map the rows first. To train on all of a text, give rows of text and set autoregressive.",
    "compute_loss_func criterion dpo_criterion model_with_dpo_criterion": "Override compute_loss, or set loss_type.",
    "optimizer_cls_and_kwargs": "Set optim in args, or pass optimizers=.",
    "quantization_config": "Set weight_quantize_algo in args.",
    "do_generation gen_args": "Set eval_with_do_generation in args, with top_k, top_p and max_new_tokens.",
    "data_args dpo_config": "args takes these settings too.",
    "disable_dropout": "DPO always disables dropout.",
    "padding_value": "Padding is masked by its position.",
    "ignore_eos_token": "The token that ends an answer always counts.",
    "model_init": "Pass the model, or its name.",
}


def refuse_keywords(trainer: str, keywords: Mapping[str, Any], config: type) -> None:
    """Say what to do about each keyword that the Trainer does not take. Another tool's may be None."""
    cures = {name: cure for names, cure in _CURES.items() for name in names.split()}
    settings = dict.fromkeys((field.name for field in fields(config)), f"It is a setting of {config.__name__}.")
    problems = [
        f"{trainer}() got an unexpected keyword argument {name!r}. {(settings | cures).get(name, '')}".rstrip()
        for name, value in keywords.items()
        if value is not None or name not in cures
    ]
    if problems:
        raise TypeError("\n".join(problems))


def either(**given: Any) -> Any:
    """Return the value of a parameter that has two names."""
    values = [value for value in given.values() if value is not None]
    if any(value is not values[0] for value in values):
        raise UserError(f"{' and '.join(given)} are two names of one parameter. Pass only one of them.")
    return values[0] if values else None


def build_recipe(
    kind: type[TuningRecipe], config: Any, model: Any, tokenizer: Any, adapter: Any, rows: Mapping[str, Any]
) -> TuningRecipe:
    """`rows` holds the data that was given for "train" and "dev". The config's paths serve for the rest."""
    recipe = kind(as_groups(config, kind.arguments))
    source, lora = recipe.settings(ModelArguments), recipe.settings(LoRAArguments)
    if adapter is not None:
        _ask_for_adapter(lora, adapter)
    parts = source, lora, recipe.output, as_tokenizer(tokenizer)
    if model is not None and source.model_name_or_path not in ("", model):
        notice(f"The Trainer was given a model, so model_name_or_path ({source.model_name_or_path}) is not used.")
    if isinstance(model, DecoderModel):
        _check_same_adapter(model, lora)
        source.model_name_or_path = model.config.name_or_path
        recipe.start = GivenModel(*parts, model, with_head=recipe.start.with_head)
    else:
        source.model_name_or_path = _name_of(model, source.model_name_or_path)
        recipe.start = GivenTokenizer(*parts, with_head=recipe.start.with_head)
    _use_rows(recipe, rows)
    return recipe


def load_for_script(recipe: TuningRecipe, may_add_metrics: bool) -> Any:
    """Check the run, tokenize its rows, and return the model."""
    args = recipe.args
    if not may_add_metrics:
        recipe.check_best_model_metric()
    with overwriting_decided(args):
        model = recipe.load_model()
    if args.do_train:  # A config that is derived from this one would take do_eval for a wish to evaluate.
        args.do_eval = _evaluates_while_training(args)
    return model


def _evaluates_while_training(args: Any) -> bool:
    return IntervalStrategy(args.evaluation_strategy) is not IntervalStrategy.NO


def _name_of(model: Any, in_config: str) -> str:
    if model is not None and not isinstance(model, str | os.PathLike):
        raise UserError(
            f"model is a {type(model).__module__}.{type(model).__name__}, but this Trainer takes a model of "
            "paddletrainer.models, its name or its folder. paddletrainer.Trainer trains any other Layer."
        )
    if not (name := os.fspath(model or in_config)):
        raise UserError("There is no model. Pass one, or its name or folder.")
    return name


def _ask_for_adapter(lora: LoRAArguments, adapter: Any) -> None:
    """Write a `LoRAConfig` as the settings that mean the same."""
    if not isinstance(adapter, LoRAConfig):
        raise UserError(
            f"peft_config is a {type(adapter).__module__}.{type(adapter).__name__}. Give a "
            f"paddletrainer.models.LoRAConfig, which takes {', '.join(field.name for field in fields(LoRAConfig))}."
        )
    values = {"lora_rank" if name == "r" else name: value for name, value in vars(adapter).items()}
    values["lora_alpha"] = -1 if adapter.lora_alpha is None else adapter.lora_alpha
    for field in fields(lora):
        value = getattr(lora, field.name)
        if field.name in (*values, "lora_path") and value not in (field.default, values.get(field.name)):
            raise UserError(f"{field.name} is {value!r}, but peft_config describes the adapter. Remove one of them.")
    vars(lora).update(values, lora=True)


def _check_same_adapter(model: DecoderModel, lora: LoRAArguments) -> None:
    """A cell that runs again asks for the adapter that it attached the first time. Another would be ignored."""
    if not (model.lora_config and lora.lora) or lora.lora_path:
        return
    held, asked = model.lora_config, lora.adapter_config()
    if (asked.r, asked.scale) not in ((each.r, each.scale) for each in (held, LoRAConfig())):
        raise UserError(
            f"The model has an adapter already, of rank {held.r} and scale {held.scale:g}, but the run asks for rank "
            f"{asked.r} and scale {asked.scale:g}. To train that adapter further, ask for none. For a new one, load "
            "the model again, or first call lora.merge(model)."
        )


def _use_rows(recipe: TuningRecipe, rows: Mapping[str, Any]) -> None:
    """Give the recipe its data. In a script, the data decides `do_train` and `do_eval`."""
    args, data = recipe.args, recipe.settings(RowArguments)
    named = {field.name for field in fields(data) if getattr(data, field.name) not in (field.default, None)}
    for split, name in ("train", "train_dataset"), ("dev", "eval_dataset"):
        if rows[split] is not None:
            recipe.use_rows(split, rows[split], name)
            if unused := named & {f"{split}_dataset_path", "dataset_name_or_path"}:
                notice(f"The {split} data is the Trainer's {name}, and not that of {min(unused)}.")
    args.do_train = rows["train"] is not None or bool(named & {"train_dataset_path", "dataset_name_or_path"})
    has_dev = rows["dev"] is not None or bool(named & {"dev_dataset_path", "dev_share"})
    is_on = _evaluates_while_training(args)
    if is_on and not has_dev and "dataset_name_or_path" not in named:
        raise UserError('Evaluation is on, but there is no eval_dataset. Give one, or set evaluation_strategy="no".')
    args.do_eval = has_dev or is_on
