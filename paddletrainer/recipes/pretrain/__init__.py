"""Pretraining on token files, from random weights or from a model's. A config with rows of text goes to `text.py`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from paddletrainer.arguments import files
from paddletrainer.checkpoint.record import EVAL_DATA, TRAIN_DATA, RecordPart
from paddletrainer.data.pretraining.corpus import PARTS, Corpus
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.models import DecoderConfig
from paddletrainer.monitoring.messages import notice
from paddletrainer.recipes.arguments import LoRAArguments
from paddletrainer.recipes.pretrain import sizing
from paddletrainer.recipes.pretrain.arguments import PretrainArguments, PretrainModelArguments, TokenDataArguments
from paddletrainer.recipes.pretrain.text import TextPretrain
from paddletrainer.recipes.recipe import Recipe
from paddletrainer.recipes.record import data_settings, digest

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM
    from paddletrainer.trainer import Trainer

_TEXT_KEYS = {
    "dataset_name_or_path",
    "train_dataset_path",
    "dev_dataset_path",
    "eval_dataset_path",
    "test_dataset_path",
}


class Pretrain(Recipe):
    name = "pretrain"
    arguments = (PretrainModelArguments, LoRAArguments, TokenDataArguments, PretrainArguments)
    length_setting = "max_seq_length"
    metrics = ("loss", "ppl")

    def __init__(self, parsed: Sequence[Any]) -> None:
        super().__init__(parsed)
        self.model, self.data = self.settings(PretrainModelArguments), self.settings(TokenDataArguments)
        self.corpus: Corpus | None = None  # A rank that is sent its batches never opens it.

    @classmethod
    def from_command(cls, argv: list[str], prog: str = "paddletrainer") -> Recipe:
        if _names_text(argv):
            return TextPretrain.from_command(_with_models_tokenizer(argv), prog)
        return super().from_command(argv, prog)

    @classmethod
    def parse(cls, argv: list[str], prog: str = "paddletrainer") -> Sequence[Any]:
        return super().parse(_with_models_tokenizer(argv), prog)

    def prepare(self) -> None:
        config, self.tokenizer = self.read_config(), self.start.read_tokenizer()
        self.config = self.fit(config, self.tokenizer)
        self.start.check(self.config)
        if self.args.should_load_dataset:
            self.corpus = self.open_corpus(self.config.vocab_size)
            rows = max(self.args.max_steps, 0) * self.args.global_batch * self.args.do_train
            notice("\n".join(self.corpus.describe(rows)))

    def build_trainer(self, model: "CausalLM") -> "Trainer":
        from paddletrainer.recipes.pretrain.trainer import PretrainingTrainer

        return PretrainingTrainer(model, self.args, self.tokenizer, self.corpus)

    def test_dataset(self, trainer: Any) -> Any:
        return trainer.held_out("test")

    def record_parts(self, trainer: "Trainer") -> dict[str, RecordPart]:
        settings, parts = data_settings(self.data, self.start, self.tokenizer), {}
        if self.corpus:
            # The number of training rows follows from max_steps, and so says nothing of the data.
            parts[TRAIN_DATA] = RecordPart({"digest": _digest_of(self.corpus, "training"), "rows": None}, settings)
        if self.corpus and self.args.do_eval:
            parts[EVAL_DATA] = RecordPart({"digest": _digest_of(self.corpus, "validation")}, settings)
        return parts

    def read_config(self) -> DecoderConfig:
        return sizing.read_config(self.start, self.model)

    def fit(self, config: DecoderConfig, tokenizer: Tokenizer | None) -> DecoderConfig:
        return sizing.fit(config, tokenizer, self.model, self.data.max_seq_length)

    def open_corpus(self, vocabulary_size: int) -> Corpus:
        flags = self.args.do_train, self.args.do_eval, self.args.do_predict
        needed = [part for part, is_needed in zip(PARTS, flags, strict=True) if is_needed]
        return Corpus(self.data.input_dir, self.data.split, needed, self.data.max_seq_length, vocabulary_size)


def _names_text(argv: list[str]) -> bool:
    """Return whether the flags or the config file name rows of text."""
    stored = files.read_config(argv[0]) if argv and not argv[0].startswith("-") else {}
    flags = {word.partition("=")[0].removeprefix("--") for word in argv if word.startswith("--")}
    return not _TEXT_KEYS.isdisjoint(flags | {key for key, value in stored.items() if value})


def _with_models_tokenizer(argv: list[str]) -> list[str]:
    """PaddleNLP's files name their model twice. A flag that changes the model must not leave the old tokenizer."""
    flags = {word.partition("=")[0] for word in argv}
    if "--model_name_or_path" not in flags or "--tokenizer_name_or_path" in flags or argv[0].startswith("-"):
        return argv
    stored = files.read_config(argv[0])
    if not stored.get("tokenizer_name_or_path") or stored["tokenizer_name_or_path"] != stored.get("model_name_or_path"):
        return argv
    notice("The tokenizer follows --model_name_or_path. To keep the config file's, give --tokenizer_name_or_path.")
    return [*argv, "--tokenizer_name_or_path", ""]


def _digest_of(corpus: Corpus, part: str) -> str:
    sources = [
        (source.file.fingerprint(), round(source.weight, 9), source.parts[part].start, source.parts[part].stop)
        for source in corpus.sources
    ]
    return digest([sources, corpus.length])


# Scripts unpack these three.
ARGUMENTS, main = (PretrainModelArguments, TokenDataArguments, PretrainArguments), Pretrain.main
