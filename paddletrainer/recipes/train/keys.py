"""The dataclasses that declare the keys of `train`."""

from paddletrainer.recipes.recipe import Recipe
from paddletrainer.recipes.train.arguments import StageArguments
from paddletrainer.recipes.train.stages import RECIPES
from paddletrainer.recipes.train.unused import UnusedKeys, unused_beside


def argument_classes(recipe: type[Recipe]) -> tuple[type, ...]:
    """Return the dataclasses that a config fills, if its stage runs this recipe."""
    return StageArguments, unused_beside((StageArguments, *recipe.arguments)), *recipe.arguments


def all_argument_classes() -> tuple[type, ...]:
    """Return those of all stages together. Of several declarations of a key, the first says most."""
    return StageArguments, *(group for recipe in RECIPES for group in recipe.arguments), UnusedKeys
