"""What a recipe would do with its model and data. If one part has a problem, the others are still examined."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from paddletrainer.backend.devices import has_16_bit_arithmetic
from paddletrainer.callbacks.trackers import tracker_problems
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.errors import UserError
from paddletrainer.models import AutoConfig, DecoderConfig
from paddletrainer.models.specs.quantization import Quantization
from paddletrainer.optimization.catalog import OPTIMIZERS
from paddletrainer.recipes.arguments import RecipeArguments, RowArguments
from paddletrainer.recipes.check.adapters import AdapterParts
from paddletrainer.recipes.check.memory import Workload
from paddletrainer.recipes.check.rounding import rounding_warnings
from paddletrainer.recipes.check.rows import Survey, rough_tokenizer, survey
from paddletrainer.recipes.pretrain import Pretrain
from paddletrainer.recipes.recipe import Recipe
from paddletrainer.recipes.tuning import TuningRecipe

_ANY_VOCABULARY = 1 << 62


@dataclass
class Job:
    """What is known of a run. A figure is None if a problem prevents computing it."""

    args: RecipeArguments
    config: DecoderConfig | None = None
    length: int = 0
    lora_rank: int = 0
    rows_per_epoch: int | None = None
    is_estimated: bool = False
    data: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    quantization: Quantization | None = None
    adapter: AdapterParts | None = None
    lora_dropout: bool = False

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.problems += str(error).splitlines()

    @property
    def steps(self) -> int | None:
        args = self.args
        if not args.do_train or args.max_steps > 0:
            return args.max_steps if args.do_train else 0
        if self.rows_per_epoch is None or not 0 <= args.num_train_epochs < math.inf:
            return None
        rounded = math.floor if args.dataloader_drop_last else math.ceil
        per_epoch = max(rounded(self.rows_per_epoch / args.global_batch), 1)
        return max(math.floor(round(per_epoch * args.num_train_epochs, 6)), 1) if args.num_train_epochs else 0

    def workload(self) -> Workload | None:
        """Describe the work of a rank. An unset device counts as a GPU, since another machine usually trains."""
        args, on_cpu = self.args, not has_16_bit_arithmetic(self.args.device or "gpu")
        only_evaluates = not args.do_train and (args.do_eval or args.do_predict)
        if self.config is None or only_evaluates:
            return None
        level = args.fp16_opt_level if (args.bf16 or args.fp16) and not on_cpu else "O0"
        return Workload(
            self.config,
            tokens=args.per_device_train_batch_size * self.length,
            length=self.length,
            accumulation=args.gradient_accumulation_steps,
            recompute=args.recompute,
            recompute_plan=args.recompute_plan,
            lora_rank=self.lora_rank,
            adapter=self.adapter,
            lora_dropout=self.lora_dropout,
            use_dora=bool(self.adapter and self.adapter.use_dora),
            quantization=self.quantization if self.lora_rank else None,
            weight_size=2 if level == "O2" else 4,
            gradient_size=2 if level == "O2" and not args.amp_master_grad else 4,
            optimizer=OPTIMIZERS.get(args.optim.value, OPTIMIZERS["adamw"]),
            offloads_optimizer=(args.offload_optim or args.tensorwise_offload_optimizer) and not on_cpu,
            product_size=4 if level == "O0" else 2,
            on_cpu=on_cpu,
        )


def examine(recipe: Recipe, missing: Collection[str]) -> Job:
    """Examine the model and the data. `missing` names the required settings that have no valid value."""
    job = Job(recipe.args, lora_rank=recipe.start.lora.lora_rank * recipe.start.lora.lora)
    with suppress(UserError):  # The arguments have reported it.
        job.quantization = recipe.start.lora.quantization
    if isinstance(recipe, Pretrain):
        _examine_pretraining(job, recipe, missing)
    elif isinstance(recipe, TuningRecipe):
        _examine_tuning(job, recipe, missing)
    with job.attempt():
        recipe.check_best_model_metric()
    return job


def _examine_pretraining(job: Job, recipe: Pretrain, missing: Collection[str]) -> None:
    job.length, vocabulary_size = recipe.data.max_seq_length, _ANY_VOCABULARY
    if "model_name_or_path" not in missing:
        with job.attempt():
            job.config = recipe.read_config()
            job.config = recipe.fit(job.config, recipe.start.read_tokenizer())
            vocabulary_size = job.config.vocab_size
    _check_run(job, recipe)
    if "input_dir" not in missing:
        with job.attempt():
            job.data = recipe.open_corpus(vocabulary_size).describe((job.steps or 0) * job.args.global_batch)


def _examine_tuning(job: Job, recipe: TuningRecipe, missing: Collection[str]) -> None:
    job.length, rough = recipe.row_length, rough_tokenizer()
    tokenizer: Tokenizer | None = rough
    if "model_name_or_path" not in missing:
        with job.attempt():
            job.config = recipe.read_config()
            tokenizer = _tokenizer(job, recipe, rough)
    job.is_estimated = tokenizer is rough
    _check_run(job, recipe)
    # Without the model's config, the rows are read for a model that accepts any token id.
    config = job.config or AutoConfig.for_model("gpt2", vocab_size=1 << 30, n_positions=recipe.row_length)
    for split in recipe.used_splits():
        with job.attempt():
            _add_survey(job, split, survey(recipe.source(split, recipe.encoder(config, tokenizer), config)))
    if job.config and job.args.do_train and job.rows_per_epoch is None:
        job.warnings.append(f"Memory is counted for rows of {job.length:,} tokens, the limit, since no rows were read.")


def _check_run(job: Job, recipe: Recipe) -> None:
    job.problems += tracker_problems(job.args)
    job.warnings += rounding_warnings(job.args)
    kind, _, card = (job.args.device or "").partition(":")
    if card and job.args.layout.processes > 1:
        job.problems.append(f'device is "{kind}:{card}", but processes cannot share one card. Set device to "{kind}".')
    if job.config:
        job.warnings += recipe.start.warnings()
        with job.attempt():
            job.config = recipe.start.as_loaded(job.config)
            recipe.start.check(job.config)
        with job.attempt():
            if adapter := recipe.start.planned_adapter(job.config):
                job.lora_rank, job.lora_dropout = adapter.r, adapter.lora_dropout > 0
                job.adapter = AdapterParts.of(adapter, job.config)


def _tokenizer(job: Job, recipe: Recipe, rough: Tokenizer) -> Tokenizer | None:
    tokenizer = recipe.start.read_tokenizer(recipe.settings(RowArguments).chat_template)
    folder = Path(recipe.start.source.model_name_or_path).expanduser()
    if tokenizer or not folder.exists() or any(folder.glob("*.safetensors")) or any(folder.glob("*.pdparams")):
        return tokenizer
    job.warnings.append(f"{folder} has a config only, so text is counted as a token for every four characters.")
    return rough


def _add_survey(job: Job, split: str, found: Survey) -> None:
    job.data.append(f"{split}: {found}")
    job.data += [f"{split}: {note}" for note in found.counts.notes]
    job.warnings += [f"{split} data: {warning}" for warning in found.counts.warnings()]
    if split == "train":
        job.rows_per_epoch, job.is_estimated = found.batch_rows, job.is_estimated or found.is_estimated
        if not found.unmeasured or found.counts.longest_row >= job.length:
            job.length = found.counts.longest_row
        else:
            job.warnings.append(
                f"Memory is counted for rows of {job.length:,} tokens, the limit, since not all rows were tokenized."
            )
