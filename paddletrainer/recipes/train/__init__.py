"""`paddletrainer train`: runs a config of PaddleFormers with the recipe that its `stage` names."""

from collections.abc import Mapping, Sequence
from typing import Any

from paddletrainer.arguments import IntervalStrategy, PdArgumentParser
from paddletrainer.arguments.findings import note, one_notice, reject
from paddletrainer.backend import cards, runtime
from paddletrainer.monitoring.messages import notice, warn_once
from paddletrainer.recipes.arguments import RecipeArguments
from paddletrainer.recipes.recipe import Recipe
from paddletrainer.recipes.train.arguments import StageArguments
from paddletrainer.recipes.train.keys import argument_classes
from paddletrainer.recipes.train.overrides import as_flags
from paddletrainer.recipes.train.stages import recipe_for
from paddletrainer.recipes.train.templates import TemplatedModel
from paddletrainer.recipes.train.translation import Translation

__all__ = ["main"]


class _StageParser(PdArgumentParser):
    """Translates the keys of PaddleFormers before it builds a recipe's dataclasses from them."""

    def _build(self, given: Mapping[str, Any], problems: list[str]) -> tuple[Any, ...]:
        with one_notice():
            translation = Translation(self._fields, given)
            parsed = super()._build(translation.run(), problems)
        if translation.evaluates_only_at_end:  # The arguments themselves take do_eval to mean "at intervals too".
            parsed[-1].evaluation_strategy = IntervalStrategy.NO
        return parsed


def main(argv: list[str]) -> None:
    recipe = build_recipe(argv)
    _warn_of_idle_cards(recipe.args)
    recipe.run(recipe.set_up())


def build_recipe(argv: Sequence[str], prog: str = "paddletrainer train") -> Recipe:
    """Return the recipe for `[config] [--flag value ...] [key=value ...]`, with its arguments read."""
    argv = as_flags(argv)
    recipe_class = recipe_for(argv)
    parser = _StageParser(
        argument_classes(recipe_class),
        prog=prog,
        description="Run a config of PaddleFormers. These are the keys of one stage: add --stage DPO or --stage PT "
        "for the others. Unset keys have PaddleFormers' defaults where those differ from the ones below.",
    )
    stage, _, *parsed = parser.parse_command(argv)
    if stage.global_batch_size > 0:
        _fit_accumulation(parsed[-1], stage.global_batch_size)
    recipe = recipe_class(parsed)
    if stage.template:
        recipe.start = TemplatedModel(recipe.start.source, recipe.start.lora, recipe.output, stage.template)
    _announce_differences(stage, recipe.args)
    return recipe


def _announce_differences(stage: StageArguments, args: RecipeArguments) -> None:
    if 0 < stage.data_parallel_size != args.layout.data:
        found = f"the ranks that the other degrees leave make it {args.layout.data}"
        note(warnings=[f"data_parallel_size is {stage.data_parallel_size}, but {found}."])
    if stage.stage != "DPO" and args.loss_weighting == "auto" and args.global_batch > args.train_batch_size:
        notice(
            "Every token of an update has the same weight, so the run does not depend on the micro-batches. "
            "PaddleFormers gives each micro-batch the same weight: set loss_weighting to batches for that."
        )


def _warn_of_idle_cards(args: RecipeArguments) -> None:
    if args.world_size == 1 and (visible := cards.count(runtime.load_paddle()).get(args.device, 1)) > 1:
        warn_once(
            f"This run uses one of {visible} cards. PaddleFormers would use all, with a global batch that much larger. "
            f"For that, start it with `paddletrainer launch --nproc {visible} -m paddletrainer train ...`."
        )


def _fit_accumulation(args: RecipeArguments, rows: int) -> None:
    at_once = args.per_device_train_batch_size * args.dataset_world_size
    steps, rest = divmod(rows, at_once)
    if rest:
        reject([f"global_batch_size is {rows}, but the ranks read {at_once} rows at once. Use a multiple of that."])
    elif args.gradient_accumulation_steps not in (1, steps):
        given = args.gradient_accumulation_steps
        reject(
            [f"global_batch_size is {rows}, which needs gradient_accumulation_steps={steps}, not {given}. Keep one."]
        )
    else:
        args.gradient_accumulation_steps = steps
