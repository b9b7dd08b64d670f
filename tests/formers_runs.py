"""Small runs of `paddletrainer train`, on configs in the form of PaddleFormers."""

import json

from paddletrainer import cli
from tests.toy_text import TEMPLATE, write_rows
from tests.tuning_runs import PAIRS, ROWS, WORDS, flags, workspace

DATA = {"SFT": "sft.jsonl", "DPO": "dpo.jsonl", "PT": "text.jsonl"}
CONFIG = """
train_dataset_type: erniekit
train_dataset_prob: "1.0"
mix_strategy: concat
max_seq_len: 64
attn_impl: flashmask
do_train: true
max_steps: 2
per_device_train_batch_size: 2
logging_steps: 1
save_strategy: no
save_checkpoint_format: flex_checkpoint
"""


def formers_workspace(folder, family="qwen3", template=TEMPLATE):
    """A model, and the rows of each stage as ERNIEKit writes them."""
    workspace(folder, family, template)
    write_rows(folder / DATA["SFT"], [{"src": [row["src"]], "tgt": [row["tgt"]]} for row in ROWS])
    pairs = [row | {"src": [row["src"]], "tgt": [], "response": [[text] for text in row["response"]]} for row in PAIRS]
    write_rows(folder / DATA["DPO"], pairs)
    write_rows(folder / DATA["PT"], [{"text": word * 5} for word in WORDS])
    return folder


def places(folder, stage="SFT", output="out"):
    rows = folder / DATA.get(stage, DATA["SFT"])
    paths = {"model_name_or_path": folder / "model", "output_dir": folder / output, "data_cache": folder / "cache"}
    return paths | {"train_dataset_path": rows, "eval_dataset_path": rows}


def write_config(folder, stage="SFT", output="out", **keys):
    """A key that is None is left out."""
    lines = dict(line.split(": ") for line in CONFIG.strip().splitlines())
    lines |= {"stage": stage} | {name: json.dumps(str(path)) for name, path in places(folder, stage, output).items()}
    file = folder / f"{output}.yaml"
    file.write_text("".join(f"{name}: {value}\n" for name, value in (lines | keys).items() if value is not None))
    return str(file)


def train(config, **settings):
    assert cli.main(["train", str(config), *flags(settings)]) == 0
