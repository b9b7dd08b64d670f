"""Writes the tables of docs/arguments.md from the fields: `python -m tests.unit.arguments.reference_page`."""

import itertools
import json
from dataclasses import MISSING
from pathlib import Path

from paddletrainer.arguments import TrainingArguments
from paddletrainer.arguments.fields import by_topic, describe
from paddletrainer.arguments.names import aliases
from paddletrainer.arguments.options import OPTION_WORDS
from paddletrainer.arguments.secrets import plain
from paddletrainer.recipes.schema import RECIPES, argument_classes
from paddletrainer.recipes.train.arguments import StageArguments
from paddletrainer.recipes.train.unused import UnusedKeys

PAGE = Path(__file__).parents[3] / "docs" / "arguments.md"
MARK = "<!-- All below is generated: python -m tests.unit.arguments.reference_page -->"


def table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def row(field):
    default = "required" if field.default is MISSING else f"`{json.dumps(plain(field.default))}`"
    choices = f" Values: {', '.join(f'`{choice}`' for choice in field.choices)}." if field.choices else ""
    meaning = (field.help + choices).replace("|", r"\|").replace("<", "&lt;")
    return [f"`{field.name}`", default, field.support.value, meaning]


def field_table(fields):
    return table(["Field", "Default", "Status", "Meaning"], map(row, fields))


def training_sections():
    yield "## TrainingArguments"
    for topic, fields in itertools.groupby(by_topic(TrainingArguments), key=lambda field: field.topic):
        yield f"### {topic}"
        yield field_table(fields)
    yield "### Option words"
    rows = []
    for name, words in OPTION_WORDS.items():
        for support, group in itertools.groupby(words, key=words.get):
            rows.append([f"`{name}`", support.value, ", ".join(f"`{word}`" for word in group)])
    yield table(["Field", "Status", "Words"], rows)


def recipe_sections():
    """A row that all recipes have stands once."""
    general = [row(field) for field in by_topic(TrainingArguments)]
    own = {
        recipe: [field for cls in argument_classes(recipe) for field in by_topic(cls) if row(field) not in general]
        for recipe in RECIPES
    }
    rows = {recipe: [row(field) for field in fields] for recipe, fields in own.items()}
    shared = [field for field in own[RECIPES[0]] if all(row(field) in rows[recipe] for recipe in RECIPES)]
    yield "## Keys of the recipes"
    yield "A recipe takes all of `TrainingArguments`, and these keys too. Some are there only for another default."
    yield "### All recipes"
    yield field_table(shared)
    for recipe, fields in own.items():
        yield f"### {recipe}"
        yield field_table(field for field in fields if row(field) not in map(row, shared))


def train_sections():
    yield "### train"
    yield (
        "[`train`](paddleformers.md) takes the keys of its stage's recipe, and these too. An inert or refused key "
        "below has that status only where the recipe does not implement it."
    )
    yield field_table([*by_topic(StageArguments), *by_topic(UnusedKeys)])


def alias_sections():
    names = {}
    for recipe in RECIPES:
        for alias, name in aliases({name for cls in argument_classes(recipe) for name in describe(cls)}).items():
            names.setdefault(alias, {})[f"`{name}`"] = None
    yield "## Other names"
    yield "These names from PaddleFormers work in files, in flags and in constructors, unless a field has that name."
    yield table(["Name", "Stands for"], ([f"`{alias}`", " or ".join(targets)] for alias, targets in names.items()))


def page():
    written = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    sections = [*training_sections(), *recipe_sections(), *train_sections(), *alias_sections()]
    return written + "\n\n".join([MARK, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
