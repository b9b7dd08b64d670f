"""What counts as public. Everything here is reached by a public import path, never by the module that defines it."""

import argparse
import contextlib
import importlib
import importlib.util
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import paddle

import paddletrainer
from paddletrainer import cli, models

#: Every name in the `__all__` of these is public. Most are PaddleNLP's submodule paths.
MODULES = [
    "paddletrainer",
    "paddletrainer.models",
    "paddletrainer.models.lora",
    "paddletrainer.argparser",
    "paddletrainer.compression_args",
    "paddletrainer.integrations",
    "paddletrainer.plugins.timer",
    "paddletrainer.trainer",
    "paddletrainer.trainer_callback",
    "paddletrainer.trainer_seq2seq",
    "paddletrainer.trainer_utils",
    "paddletrainer.training_args",
    "paddletrainer.training_args_seq2seq",
    "paddletrainer.utils",
    "paddletrainer.utils.doc",
    "paddletrainer.utils.helper",
]
#: Single names that the manual or the installed script takes from other modules.
NAMES = [
    "paddletrainer.__version__",
    "paddletrainer.callbacks.trackers.INTEGRATION_TO_CALLBACK",
    "paddletrainer.callbacks.trackers.rewrite_logs",
    "paddletrainer.cli.main",
]
#: What the manual runs with `python -m`.
SCRIPTS = ["paddletrainer.__main__", "llm.demo", "llm.run_dpo", "llm.run_finetune", "llm.run_pretrain"]
#: PaddleNLP's members with a leading underscore, which its users call and override. They count on any public class.
PADDLENLP_MEMBERS = frozenset(
    """
    __call__ _enable_delay_scale_loss _gen_kwargs _get_eval_sampler _get_learning_rate _get_train_sampler
    _globalstep_last_logged _globalstep_last_start_time _init_summary_writer _is_iterable_dataset _load_from_checkpoint
    _maybe_log_save_evaluate _memory_tracker _nested_gather _pad_across_processes _pad_tensors_to_max_len _past
    _prepare_input _prepare_inputs _remove_unused_columns _save _save_checkpoint _total_loss_scalar _wrap_model
    """.split()  # noqa: SIM905
)


@dataclass
class Entry:
    """One public thing. A class has an `instance` if its constructor sets attributes."""

    value: Any
    instance: Any = None


@dataclass
class Reached:
    """An object that users get from the product but cannot import. Only the members that the manual names count."""

    instance: Any
    members: str


@dataclass
class Words:
    """A set of words, such as the flags of a command."""

    words: list[str]


def public_entries():
    """All that is public today, by the path under which the surface file holds it."""
    entries = {path: Entry(value) for path, value in _importable()}
    entries["python -m"] = Words([name for name in SCRIPTS if importlib.util.find_spec(name)])
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer, keywords_by_event = _trained(folder)
        instances = {type(instance): instance for instance in _instances(trainer, folder)}
        entries |= _reached(trainer) | _commands()
    for entry in entries.values():
        if isinstance(entry, Entry) and isinstance(entry.value, type):
            entry.instance = instances.get(entry.value)
    return entries | {f"keywords of {event}": Words(sorted(names)) for event, names in keywords_by_event.items()}


def _importable():
    """A path that no longer imports is left out, so that the comparison names it."""
    paths = list(NAMES)
    for module in reversed(MODULES):
        with contextlib.suppress(ModuleNotFoundError):
            paths[:0] = [f"{module}.{name}" for name in importlib.import_module(module).__all__]
    for path in paths:
        module, _, name = path.rpartition(".")
        with contextlib.suppress(ModuleNotFoundError, AttributeError):
            yield path, getattr(importlib.import_module(module), name)


def _trained(folder):
    """A Trainer after a run in which every event occurs, and the keywords that each event was given."""
    keywords_by_event = {}

    def listener(event):
        return lambda self, args, state, control, **keywords: keywords_by_event.setdefault(event, set()).update(
            keywords
        )

    events = [name for name in dir(paddletrainer.TrainerCallback) if name.startswith("on_")]
    callback = type("Listener", (paddletrainer.TrainerCallback,), {event: listener(event) for event in events})
    args = paddletrainer.TrainingArguments(
        folder,
        max_steps=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        logging_steps=1,
        evaluation_strategy="steps",
        save_steps=1,
        fp16=True,
        scale_loss=1,
        skip_profile_timer=False,
        disable_tqdm=True,
    )
    rows = [{"input": [1.0], "labels": [2.0]}] * 2
    data = {"train_dataset": rows, "eval_dataset": rows}
    trainer = paddletrainer.Trainer(paddle.nn.Linear(1, 1), paddle.nn.MSELoss(), args, callbacks=[callback], **data)
    trainer.train()
    return trainer, keywords_by_event


def _instances(trainer, folder):
    from paddletrainer import integrations, trainer_utils

    seq2seq_args = paddletrainer.Seq2SeqTrainingArguments(folder, skip_profile_timer=False)
    return [
        trainer,
        trainer.args,
        trainer.callback_handler,
        seq2seq_args,
        paddletrainer.Seq2SeqTrainer(paddle.nn.Linear(1, 1), args=seq2seq_args),
        paddletrainer.PdArgumentParser(paddletrainer.TrainingArguments),
        paddletrainer.EarlyStoppingCallback(),
        paddletrainer.EMACallback(),
        paddletrainer.GradientLogger(),
        paddletrainer.PruningCallback(0.5),
        paddletrainer.RuntimeTimer("name"),
        integrations.TensorBoardCallback(mock.Mock()),
        integrations.VisualDLCallback(mock.Mock()),
        trainer_utils.IterableDatasetShard([]),
        models.AutoTokenizer.from_pretrained(_tokenizer_folder(folder)),
    ]


def _tokenizer_folder(folder):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel

    Tokenizer(WordLevel({"a": 0}, "a")).save(str(Path(folder, "tokenizer.json")))
    return folder


def _reached(trainer):
    # Arguments for float32 come first, as a model may follow the latest ones.
    paddletrainer.TrainingArguments(trainer.args.output_dir)
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = models.AutoConfig.for_model("llama", num_attention_heads=2, **sizes)
    model, ids = models.AutoModelForCausalLM.from_config(config), [[1, 2]]
    return {
        "trainer.engine": Reached(
            trainer.engine, "gradients master_weights publish_weights shards skipped squared_gradient_norms"
        ),
        "trainer.scaler": Reached(trainer.scaler, "load_state_dict scale state_dict unscale_"),
        "trainer.timers(name)": Reached(trainer.timers("name"), "__enter__ elapsed reset start stop"),
        "model": Reached(
            model,
            "config disable_dropout flops_per_token forward generate loss_count report_accuracy save_pretrained "
            "training_inputs weight_boxes",
        ),
        "model(ids)": Reached(model(ids), "logits"),
        "model(ids, labels)": Reached(model(ids, labels=ids), "logits loss"),
        "model(ids, labels, per_sample)": Reached(
            model(ids, labels=ids, per_sample=True), "sample_label_counts sample_log_probs"
        ),
        "model.generate(ids)": Reached(model.generate(ids, max_new_tokens=1), "ids scores"),
        "keywords of model.generate": Words(list(_generation_keywords(model, ids))),
    }


def _generation_keywords(model, ids):
    """The signature does not show them, so each one that the manual names is tried."""
    ones = ["eos_token_id", "max_length", "max_new_tokens", "pad_token_id", "repetition_penalty", "seed"]
    values = dict.fromkeys([*ones, "temperature", "top_k", "top_p"], 1)
    for name, value in (values | {"decode_strategy": "sampling", "do_sample": True}).items():
        with contextlib.suppress(paddletrainer.UserError, TypeError):
            model.generate(ids, **{name: value}, **({} if name.startswith("max_") else {"max_new_tokens": 1}))
            yield name


def _commands():
    commands = {"": _flags("--help")}
    for name in _first_words(commands[""]):
        commands[name] = _flags(name, "--help")
    # `check` takes the flags of the recipe too. It builds their parser, and then finds a flag without its value.
    for recipe in _first_words(commands.get("check", [])):
        commands[f"check {recipe}"] = _flags("check", recipe, "--output_dir")
    return {f"$ paddletrainer {name}".strip(): Words(flags) for name, flags in commands.items()}


def _first_words(flags):
    return [flag.removeprefix("1=") for flag in flags if flag.startswith("1=")]


def _flags(*argv):
    """What the parsers of a command accept. They are asked, as `--help` leaves out aliases and negations."""
    parsers, construct = [], argparse.ArgumentParser.__init__

    def construct_and_keep(parser, *args, **kwargs):
        construct(parser, *args, **kwargs)
        parsers.append(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "__init__", construct_and_keep),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        cli.main(argv)
    # The first parser only picks the command.
    actions = [action for parser in parsers[len(argv) > 1 :] for action in parser._actions]
    positionals = [action for action in actions if not action.option_strings]
    return sorted(
        {
            f"{name}{form}"
            for action in actions
            for name in action.option_strings or [positionals.index(action) + 1]
            for form in _forms(action)
        }
    )


def _forms(action):
    """How an argument may be typed: "" alone, "=" with any value, "=word" with that word, "+" with several values."""
    if action.nargs in (0, "?", "*"):
        yield ""
    if action.nargs in ("+", "*", argparse.REMAINDER):
        yield "+"
    if action.nargs != 0:
        shown = action.metavar.split("|") if "|" in str(action.metavar) else [""]
        yield from (f"={choice}" for choice in action.choices or shown)
