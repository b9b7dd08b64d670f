"""Trains PaddleNLP's own models with either Trainer. Run it where paddlenlp is installed.

usage: peer_job.py FOLDER. The last line of its output is JSON: results by job and by package.
"""

import importlib
import json
import sys
from pathlib import Path

import datasets
import numpy as np
import paddle
from paddlenlp import transformers
from paddlenlp.data import DataCollatorForSeq2Seq

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijk"]
SHAPE = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def bert(folder, draw):
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    tokenizer = transformers.BertTokenizer(str(folder / "vocab.txt"))
    texts = [" ".join(draw.choice(WORDS[5:], draw.randint(2, 8))) for _ in range(16)]
    rows = [{**tokenizer(text), "label": int("a" in text), "text": text} for text in texts]
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SHAPE, num_labels=2))

    def accuracy(prediction):
        return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}

    given = {"tokenizer": tokenizer, "criterion": paddle.nn.CrossEntropyLoss(), "compute_metrics": accuracy}
    return model, datasets.Dataset.from_list(rows), given


def llama(folder, draw):
    rows = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in draw.randint(1, 16, (16, 9))]
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)), rows, {}


def t5(folder, draw):
    tokenizer = bert(folder, draw)[2]["tokenizer"]
    rows = [{"input_ids": ids[:5].tolist(), "labels": ids[5:].tolist()} for ids in draw.randint(2, 16, (16, 8))]
    config = transformers.T5Config(vocab_size=16, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    config.decoder_start_token_id = config.bos_token_id = 0
    model = transformers.T5ForConditionalGeneration(config)

    def ids(prediction):
        return {"id_sum": int(prediction.predictions.sum()), "width": prediction.predictions.shape[1]}

    return (
        model,
        rows,
        {"tokenizer": tokenizer, "data_collator": DataCollatorForSeq2Seq(tokenizer), "compute_metrics": ids},
    )


def run(job, package, folder):
    library = importlib.import_module(package)
    folder.mkdir(parents=True)
    paddle.seed(0)
    model, rows, given = job(folder, np.random.RandomState(0))
    losses, events = [], []

    class Record(library.TrainerCallback):
        def __getattribute__(self, name):
            if name.startswith("on_"):
                events.append(name)
            return super().__getattribute__(name)

        def on_log(self, args, state, control, logs=None, **kwargs):
            losses.extend([logs["loss"]] if "loss" in logs else [])

    prefix, generation = (
        ("Seq2Seq", {"predict_with_generate": True, "generation_max_length": 4}) if job is t5 else ("", {})
    )
    args = getattr(library, f"{prefix}TrainingArguments")(
        str(folder),
        device="cpu",
        report_to="none",
        disable_tqdm=True,
        learning_rate=1e-2,
        warmup_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        evaluation_strategy="epoch",
        save_steps=3,
        **generation,
    )
    trainer = getattr(library, f"{prefix}Trainer")(
        model=model, args=args, train_dataset=rows, eval_dataset=rows, callbacks=[Record], **given
    )
    trainer.train()
    metrics = {key: value for key, value in trainer.evaluate().items() if "second" not in key and "runtime" not in key}
    trainer.save_model()
    loaded = type(model).from_pretrained(str(folder)).state_dict()
    reloads = all(np.array_equal(value, loaded[name]) for name, value in model.state_dict().items())
    return {"losses": losses, "metrics": metrics, "events": events, "reloads": reloads}


if __name__ == "__main__":
    paddle.set_device("cpu")
    packages = "paddlenlp.trainer", "paddletrainer"
    results = {
        job.__name__: [run(job, package, Path(sys.argv[1], job.__name__, package)) for package in packages]
        for job in (bert, llama, t5)
    }
    print(json.dumps(results))
