"""For PaddleNLP's interpreter: paddlenlp_job.py FOLDER. Trains a tiny Llama once for each kind of checkpoint."""

import json
import sys
from pathlib import Path

import numpy as np

ROWS = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in np.random.RandomState(0).randint(0, 32, (16, 7))]
SETTINGS = {
    "device": "cpu",
    "report_to": "none",
    "disable_tqdm": True,
    "max_steps": 6,
    "save_steps": 3,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.02,
    "warmup_steps": 2,
}


def main(folder):
    from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

    class Record(TrainerCallback):
        def on_log(self, args, state, control, logs=None, **kwargs):
            losses.extend([logs["loss"]] if "loss" in logs else [])

    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    for kind in ("classic", "unified"):
        fused = {"fuse_attention_qkv": kind == "unified", "fuse_attention_ffn": kind == "unified"}
        args = TrainingArguments(str(folder / kind), unified_checkpoint=kind == "unified", **SETTINGS)
        model, losses = LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes, **fused)), []
        Trainer(model=model, args=args, train_dataset=ROWS, callbacks=[Record()]).train()
        (folder / kind / "losses.json").write_text(json.dumps(losses))
    assert_loads_our_checkpoint(model, folder / "ours")


def assert_loads_our_checkpoint(model, folder):
    import paddletrainer

    args = paddletrainer.TrainingArguments(str(folder), **SETTINGS)
    paddletrainer.Trainer(model, args=args, train_dataset=ROWS).train()
    loaded = type(model).from_pretrained(str(folder / "checkpoint-6")).state_dict()
    for name, weight in model.state_dict().items():
        np.testing.assert_array_equal(loaded[name].numpy(), weight.numpy(), err_msg=name)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))
    main(Path(sys.argv[1]))
