"""The settings of pretraining."""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass

from paddletrainer.arguments import IntervalStrategy, Settings, inert, refused, setting
from paddletrainer.data.pretraining.samples import parse_split
from paddletrainer.errors import UserError
from paddletrainer.recipes.arguments import (
    RecipeArguments,
    RowArguments,
    TrainedModelArguments,
    TuningArguments,
    data_sets,
)

_NO_CACHE = "The sample index is built at every start, and never stored."
_USUAL_FLOOR = 1e-5


@dataclass
class PretrainModelArguments(TrainedModelArguments):
    """Model."""

    continue_training: bool = False
    num_hidden_layers: int | None = setting(None, "Replaces the number of layers in the model's config.", at_least=1)


@dataclass
class TokenDataArguments(Settings):
    """Data."""

    input_dir: str = setting(
        MISSING,
        "A folder of token files, one prefix, or a mixture: '0.7 data/a 0.3 data/b'."
        " For rows of text, set train_dataset_path in its place: pretrain_text lists its settings.",
    )
    split: str = setting("949,50,1", "The relative sizes of each file's training, validation and test parts.")
    max_seq_length: int = setting(1024, "The tokens in a row.", at_least=1)
    data_impl: str = refused(
        "mmap", "The format of the token files.", cure="Use mmap, which `paddletrainer preprocess` writes."
    )
    data_cache: str | None = inert(None, _NO_CACHE)
    share_folder: bool = inert(False, _NO_CACHE)
    skip_warmup: bool = inert(True, "Token files are read as their samples are needed.")

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        try:
            parse_split(self.split)
        except UserError as error:
            yield str(error)


@dataclass
class PretrainArguments(RecipeArguments):
    """Recipe."""

    min_learning_rate: float | None = setting(
        None, f"The floor of a decaying schedule. Unset, it is min_lr, or else {_USUAL_FLOOR}.", at_least=0
    )
    min_lr: float = setting(None, "The same as min_learning_rate.", at_least=0)
    decay_steps: float | None = setting(
        None, "The update at which the schedule reaches its floor. Unset, it is max_steps.", at_least=0
    )
    eval_iters: int = setting(
        10, "An evaluation takes the rows of this many global batches. -1 takes the whole part.", at_least=-1
    )
    unified_checkpoint: bool = True
    dataloader_shuffle: bool = inert(False, "The samples are always shuffled.")
    enable_linear_fused_grad_add: bool = inert(False, "There is one way to accumulate gradients.")

    def fill_in(self) -> None:
        if self.min_learning_rate is None:
            self.min_learning_rate = min(_USUAL_FLOOR, self.learning_rate) if self.min_lr is None else self.min_lr
        if self.min_lr is None:
            self.min_lr = min(self.min_learning_rate, self.learning_rate)
        # The run is one pass over its samples. Counted in steps, its end is a place from which it can be extended.
        if self.save_strategy is IntervalStrategy.EPOCH:
            self.save_strategy, self.save_steps = IntervalStrategy.STEPS, max(self.max_steps, 1)
        if self.evaluation_strategy is IntervalStrategy.EPOCH:
            self.evaluation_strategy, self.eval_steps = IntervalStrategy.STEPS, max(self.max_steps, 1)
        super().fill_in()

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        if self.do_train and self.max_steps < 1:
            yield f"max_steps is {self.max_steps}, but pretraining counts updates and not epochs. Set max_steps."
        if self.min_learning_rate is not None and self.min_learning_rate > max(self.learning_rate, self.min_lr):
            yield f"min_learning_rate={self.min_learning_rate} is above learning_rate={self.learning_rate}. Lower it."
        elif self.min_lr != self.min_learning_rate:
            yield f"min_lr is {self.min_lr}, and min_learning_rate is {self.min_learning_rate}. Keep one."
        if self.eval_iters == 0:
            yield "eval_iters is 0. Make it positive, or -1 for the whole part."


@dataclass
class TextModelArguments(PretrainModelArguments):
    """Model."""

    continue_training: bool = True


@dataclass
class TextDataArguments(RowArguments):
    """Data."""

    dataset_name_or_path: str | None = data_sets(None, "A folder with train.json and dev.json, a file, or a hub name.")
    train_dataset_path: str | None = data_sets(None, "The text to train on: files, folders or hub names.")
    dev_dataset_path: str | None = data_sets(None, "The text to evaluate.")
    test_dataset_path: str | None = data_sets(None, "The text for do_predict.")
    max_seq_length: int = setting(1024, "The most tokens in a row. A longer document goes on in the next.", at_least=1)
    zero_padding: bool = True
    truncate_packing: bool = setting(True, "Fill each packed row. Its last document goes on in the next row.")
    chat_template: str | None = setting(None, "A template to save with the tokenizer. Text is trained without it.")
    input_dir: str | None = refused(
        None, "Token files.", cure="Rows of text are named too. Keep either the token files or the rows."
    )
    split: str | None = refused(None, "Divides token files.", cure="To hold out some rows of text, set dev_share.")


@dataclass
class TextArguments(TuningArguments):
    """Recipe."""

    min_learning_rate: float | None = setting(None, "The same as min_lr.", at_least=0)
    decay_steps: int = setting(0, "If positive, the update at which the schedule reaches its end.", at_least=0)

    def fill_in(self) -> None:
        self.min_lr = self.min_lr or self.min_learning_rate or 0.0
        super().fill_in()

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        if self.min_learning_rate not in (None, self.min_lr):
            yield f"min_lr is {self.min_lr}, and min_learning_rate is {self.min_learning_rate}. Keep one."
