"""A recipe's settings as one flat object, for scripts and notebooks. The keys are those of its config files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from paddletrainer.arguments import PdArgumentParser, Settings, TrainingArguments
from paddletrainer.arguments.files import read_config
from paddletrainer.errors import UserError

Config = TypeVar("Config", bound="FlatConfig")
# A script's `TrainingArguments` leave these false without meaning anything by it.
_COPIED_IF_TRUE = ("do_train", "overwrite_output_dir")


@dataclass
class FlatConfig(Settings):
    """The first base of a config such as `SFTConfig`. Its other bases are the `arguments` of its recipe.

    These defaults differ from the command's. A script brings its model, and `script_folder` decides on overwriting.
    """

    model_name_or_path: str = ""
    output_dir: str = "trainer_output"
    overwrite_output_dir: bool | None = None
    do_train: bool = True

    @classmethod
    def from_file(cls: type[Config], path: str | os.PathLike[str], **changes: Any) -> Config:
        """Read a JSON or YAML config file of the recipe's command. `changes` replace its values."""
        return PdArgumentParser(cls).parse_dict(read_config(path) | changes)[0]


def as_config(kind: type[Config], args: Any) -> Config:
    """Return what a Trainer was given as `args` as a config of its kind."""
    if args is None or isinstance(args, kind):
        return args or kind()
    if isinstance(args, FlatConfig) or not isinstance(args, TrainingArguments):
        raise UserError(
            f"args is a {type(args).__name__}, but this Trainer takes paddletrainer.{kind.__name__}. "
            f"Build one from keywords, or read a config file with {kind.__name__}.from_file."
        )
    known = {field.name for field in fields(kind) if field.init}
    if unknown := [field.name for field in fields(args) if field.init and field.name not in known]:
        raise UserError(
            f"{type(args).__name__} has settings that {kind.__name__} lacks: {', '.join(unknown)}. "
            f"Derive it from {kind.__name__}."
        )
    values = {field.name: getattr(args, field.name) for field in fields(args) if field.init}
    values |= {name: values[name] or None for name in _COPIED_IF_TRUE}
    return kind(**{name: value for name, value in values.items() if value is not None})


def as_groups(config: FlatConfig, kinds: Sequence[type]) -> list[Any]:
    """Return the groups that parsing would give. The config itself serves as the last one, the training arguments."""
    groups: list[Any] = []
    for kind in kinds[:-1]:
        # The config has checked these values and reported the inert ones, which building a group would repeat.
        group: Any = object.__new__(kind)
        vars(group).update({field.name: getattr(config, field.name) for field in fields(kind)})
        groups.append(group)
    return [*groups, config]
