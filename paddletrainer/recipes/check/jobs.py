"""What a recipe would do with its model and data. A part that fails is noted, and the others are still looked at."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from paddletrainer.callbacks.trackers import tracker_problems
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.data.tuning.cache import Source
from paddletrainer.data.tuning.packing import Packing
from paddletrainer.errors import UserError
from paddletrainer.models import AutoConfig, DecoderConfig
from paddletrainer.recipes import base, dpo, finetune, pretrain
from paddletrainer.recipes.arguments import LoRAArguments, ModelArguments, RecipeArguments, RowArguments
from paddletrainer.recipes.check.memory import Workload
from paddletrainer.recipes.check.rows import Survey, rough_tokenizer, survey
from paddletrainer.recipes.pretrain.arguments import PretrainArguments, PretrainModelArguments, TokenDataArguments

__all__ = ["Job", "examine"]

_ANY_VOCABULARY = 1 << 62


@dataclass
class Job:
    """What is known of a run. A figure that a problem keeps from being known is None."""

    args: RecipeArguments
    config: DecoderConfig | None = None
    length: int = 0
    lora_rank: int = 0
    rows: int | None = None
    """Of one epoch."""
    is_estimated: bool = False
    data: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.problems += str(error).splitlines()

    @property
    def global_batch(self) -> int:
        args = self.args
        return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size

    @property
    def steps(self) -> int | None:
        args = self.args
        if not args.do_train or args.max_steps > 0:
            return args.max_steps if args.do_train else 0
        if self.rows is None or not 0 <= args.num_train_epochs < math.inf:
            return None
        per_epoch = max((math.floor if args.dataloader_drop_last else math.ceil)(self.rows / self.global_batch), 1)
        return max(math.floor(round(per_epoch * args.num_train_epochs, 6)), 1) if args.num_train_epochs else 0

    def workload(self) -> Workload | None:
        """An unset device is taken for a GPU: the machine that checks is seldom the one that trains."""
        if self.config is None:
            return None
        args, on_cpu = self.args, self.args.device == "cpu"
        level = args.fp16_opt_level if (args.bf16 or args.fp16) and not on_cpu else "O0"
        return Workload(
            self.config,
            tokens=args.per_device_train_batch_size * self.length,
            length=self.length,
            accumulation=args.gradient_accumulation_steps,
            recompute=args.recompute,
            lora_rank=self.lora_rank,
            weight_size=2 if level == "O2" else 4,
            gradient_size=2 if level == "O2" and not args.amp_master_grad else 4,
            product_size=4 if level == "O0" else 2,
            on_cpu=on_cpu,
        )


def examine(recipe: str, parsed: tuple[Any, ...]) -> Job:
    """`parsed` holds an instance of each of the recipe's `ARGUMENTS`."""
    if recipe == "pretrain":
        return _pretraining(*parsed)
    source, lora, data, _, args = parsed
    if recipe == "finetune":
        return _tuning(finetune, data.max_length, source, lora, data, args)
    return _tuning(dpo, data.max_seq_len, source, lora, data, args)


def _pretraining(source: PretrainModelArguments, data: TokenDataArguments, args: PretrainArguments) -> Job:
    job, vocabulary_size = Job(args, length=data.max_seq_length), _ANY_VOCABULARY
    if _is_given(source.model_name_or_path):
        with job.attempt():
            job.config = pretrain.read_config(source)
            job.config, _ = pretrain.fitted(job.config, source, data)
            vocabulary_size = job.config.vocab_size
    _check_run(job, source)
    if _is_given(data.input_dir):
        with job.attempt():
            job.data = pretrain.open_corpus(data, args, vocabulary_size).describe((job.steps or 0) * job.global_batch)
    return job


def _tuning(
    recipe: ModuleType,
    limit: int,
    source: ModelArguments,
    lora: LoRAArguments,
    data: RowArguments,
    args: RecipeArguments,
) -> Job:
    job = Job(args, length=limit, lora_rank=lora.lora_rank * lora.lora)
    tokenizer: Tokenizer | None = rough_tokenizer()
    if _is_given(source.model_name_or_path):
        with job.attempt():
            job.config = base.read_config(source)
            tokenizer = _tokenizer(job, source, data)
    _check_run(job, source, lora)
    if job.config and lora.lora_path:
        with job.attempt():
            job.lora_rank = base.read_adapter(job.config, source.model_name_or_path, lora.lora_path).config.r
    # Without the model's config, the rows are read for one that takes any id.
    config = job.config or AutoConfig.for_model("gpt2", vocab_size=1 << 30, n_positions=limit)
    for split, is_used in {"train": args.do_train, "dev": args.do_eval, "test": args.do_predict}.items():
        if is_used and (split != "test" or recipe is finetune):
            with job.attempt():
                packing = Packing(limit if data.zero_padding else None, data.greedy_zero_padding and split == "train")
                files, encoder = recipe.files_of(data, split), recipe.encoder_for(config, tokenizer, data)
                _note(job, split, survey(Source(files, data.data_encoding, encoder, packing, config.vocab_size)))
    return job


def _is_given(value: str) -> bool:
    """A required field that is missing has been reported already, and holds its name in angle brackets."""
    return not (value.startswith("<") and value.endswith(">"))


def _check_run(job: Job, source: ModelArguments, lora: LoRAArguments | None = None) -> None:
    job.problems += tracker_problems(job.args)
    if job.config:
        with job.attempt():
            base.check_run(job.config, source, job.args, lora)


def _tokenizer(job: Job, source: ModelArguments, data: RowArguments) -> Tokenizer | None:
    tokenizer, folder = base.read_tokenizer(source, data.chat_template), Path(source.model_name_or_path).expanduser()
    if tokenizer or not folder.exists() or any(folder.glob("*.safetensors")) or any(folder.glob("*.pdparams")):
        return tokenizer
    job.is_estimated = True
    job.warnings.append(f"{folder} has a config only, so text is counted as a token for every four characters.")
    return rough_tokenizer()


def _note(job: Job, split: str, found: Survey) -> None:
    job.data.append(f"{split}: {found}")
    job.warnings += [f"{split} data: {drop}" for drop in found.counts.drops()]
    if found.counts.unshifted_rows:
        job.warnings.append(f"{split} data: {found.counts.unshifted_rows} rows have unshifted labels, to be shifted.")
    if split == "train":
        job.rows, job.is_estimated = found.batch_rows, job.is_estimated or bool(found.unmeasured)
        # Rows that were not measured may be as long as the limit allows.
        job.length = max(found.counts.longest_row, job.length if found.unmeasured else 0)
