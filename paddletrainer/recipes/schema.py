"""`paddletrainer schema`: the JSON Schema of the config files."""

import argparse
import json
import pkgutil

from paddletrainer.arguments import TrainingArguments
from paddletrainer.arguments.schema import json_schema
from paddletrainer.recipes import CATALOG

RECIPES = tuple(CATALOG)


def argument_classes(recipe: str) -> tuple[type, ...]:
    """Return the dataclasses that a recipe's config file fills."""
    if recipe == "train":
        return pkgutil.resolve_name("paddletrainer.recipes.train.keys:all_argument_classes")()
    return pkgutil.resolve_name(CATALOG[recipe][0]).arguments


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="paddletrainer schema",
        description="Print a JSON Schema. An editor uses it for a config file that names it under the key $schema.",
    )
    choices = (*RECIPES, "train")
    parser.add_argument("recipe", nargs="?", choices=choices, help="without one, the schema is of TrainingArguments")
    recipe = parser.parse_args(argv).recipe
    classes = argument_classes(recipe) if recipe else (TrainingArguments,)
    print(json.dumps(json_schema(classes, f"paddletrainer {recipe or 'TrainingArguments'}"), indent=2))
