"""For the interpreter of PaddleNLP or PaddleFormers: `python -m tests.compat.trainers_job LIBRARY FOLDER`.

It trains the library's models with its Trainer and its subclasses, takes them over, and does so again. Each run's
losses go to FOLDER/losses.json.
"""

import importlib
import json
import sys
from types import SimpleNamespace

import paddle

from tests.compat.foreign_job import FOLDER, IDS, LIBRARY, ROWS, base, build

SETTINGS = {"device": "cpu", "report_to": [], "disable_tqdm": True, "learning_rate": 1e-2, "logging_steps": 1}
SETTINGS |= {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_strategy": "no"}
# PaddleFormers shuffles its rows into another order.
SETTINGS |= {"amp_master_grad": False, "dataloader_shuffle": False} if LIBRARY == "paddleformers" else {}


def module(name):
    return importlib.import_module(f"{LIBRARY}.{name}")


def plain(kind, folder):
    args = module("trainer").TrainingArguments(folder, **SETTINGS)
    return module("trainer").Trainer(build(kind, args), args=args, train_dataset=ROWS)


def sft(kind, folder):
    paths = ("trl", "trl") if LIBRARY == "paddlenlp" else ("cli.train.sft.sft_config", "cli.train.sft.sft_trainer")
    args = module(paths[0]).SFTConfig(folder, dataset_kwargs={"skip_prepare_dataset": True}, **SETTINGS)
    tokenizer = SimpleNamespace(pad_token_id=0, pad_token="<pad>", padding_side="right")
    given = {"tokenizer": tokenizer, "data_collator": paddle.io.dataloader.collate.default_collate_fn}
    return module(paths[1]).SFTTrainer(model=build(kind, args), args=args, train_dataset=ROWS, **given)


def packed_pairs(rows):
    """Each row holds a prompt of 2 tokens, a chosen answer of 3 and a rejected one of 3."""
    ids = paddle.to_tensor([row["ids"].tolist() for row in rows])
    count, answers = len(rows), paddle.to_tensor([[0, 0, 1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1, 1, 1]])
    return {
        "input_ids": ids[:, :-1],
        "position_ids": paddle.arange(8).tile([count, 1]),
        "attention_mask": paddle.ones([count, 1, 8, 8], "bool").tril(),
        "chosen_labels": ids[:, 1:] * answers[0],
        "rejected_labels": ids[:, 1:] * answers[1],
        "response_indexs": paddle.to_tensor([[row, 2, 5, 8] for row in range(count)]),
    }


def dpo(kind, folder):
    args = module("trainer").TrainingArguments(folder, **SETTINGS)
    config = SimpleNamespace(beta=0.1, loss_type="sigmoid", label_smoothing=0.0, pref_loss_ratio=1.0, simpo_gamma=0.5)
    vars(config).update(sft_loss_ratio=0, dpop_lambda=50, reference_free=False, lora=False, ref_model_update_steps=-1)
    if "paddletrainer.takeover" not in sys.modules:  # Paddle 3.3 refuses the wrapper that PaddleNLP asks for.
        paddle.distributed.fleet.distributed_model = lambda model: model
    models = {"model": build(kind, args), "ref_model": base(kind)}
    given = {"train_dataset": [{"ids": ids} for ids in IDS], "data_collator": packed_pairs}
    return module("trl").DPOTrainer(**models, dpo_config=config, args=args, **given)


RUNS = {
    "paddlenlp": [(sft, "llama"), (sft, "llama+lora"), (dpo, "llama")],
    "paddleformers": [(plain, "llama"), (plain, "ernie"), (plain, "ernie+lora"), (sft, "ernie"), (sft, "llama+lora")],
}[LIBRARY]


def losses_of(make, kind, side):
    losses, trainer = [], make(kind, str(FOLDER / side / make.__name__ / kind))

    class Record(module("trainer").TrainerCallback):
        def on_log(self, args, state, control, logs=None, **kwargs):
            losses.extend([logs["loss"]] if "loss" in logs else [])

    trainer.add_callback(Record)
    trainer.train()
    assert isinstance(trainer, sys.modules["paddletrainer"].Trainer) == (side == "ours")
    return losses


if __name__ == "__main__":
    paddle.device.synchronize = lambda: None  # PaddleFormers' Trainer calls it, and it fails on a CPU.
    results = {f"{make.__name__} {kind}": {"theirs": losses_of(make, kind, "theirs")} for make, kind in RUNS}
    importlib.import_module("paddletrainer.takeover")
    for make, kind in RUNS:
        results[f"{make.__name__} {kind}"]["ours"] = losses_of(make, kind, "ours")
    (FOLDER / "losses.json").write_text(json.dumps(results))
