"""A checkpoint of format version 1, which must load for good. Never make it anew.

Two processes under sharding stage 3 wrote it with `train`, at step 2. `uninterrupted.json` is what their run gave.
"""

import json
import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import paddle
from safetensors.numpy import load_file

from paddletrainer import EMACallback, Trainer, TrainerCallback, TrainingArguments
from paddletrainer.checkpoint.reader import read_weights

KEPT = Path(__file__).parent / "version_1"


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = paddle.nn.Linear(33, 33), paddle.nn.Linear(33, 1)

    def forward(self, x, labels):
        return (self.narrow(self.wide(x).tanh()).squeeze(1) - labels).square().mean()


class Steps(TrainerCallback):
    seen = np.zeros(0, "int64")

    def on_step_end(self, args, state, control, **kwargs):
        self.seen = np.append(self.seen, state.global_step)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def train(folder, resume=None, **layout):
    draws = np.random.RandomState(0).normal(size=(12, 34)).astype("float32")
    rows = [{"x": row[1:], "labels": row[0]} for row in draws]
    settings = {"max_steps": 6, "save_steps": 2, "logging_steps": 3, "learning_rate": 0.01, "warmup_steps": 1}
    args = TrainingArguments(str(folder), device="cpu", fp16=True, disable_tqdm=True, **settings, **layout)
    trainer = Trainer(Model(), None, args, None, rows, rows, callbacks=[steps := Steps(), EMACallback(0.5)])
    trainer.train(resume)
    return {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "averaged_loss": trainer.evaluate()["eval_loss"],
        "steps": steps.seen.tolist(),
        "good_updates": trainer.scaler.state_dict()["incr_count"],
    }


def test_it_resumes(tmp_path):
    shutil.copytree(KEPT / "checkpoint-2", tmp_path / "checkpoint-2")
    result = train(tmp_path, True, per_device_train_batch_size=4)
    for key, expected in json.loads((KEPT / "uninterrupted.json").read_text()).items():
        np.testing.assert_allclose(result[key], expected, rtol=1e-5, err_msg=key)


def test_the_documented_format_is_enough_to_read_it():
    """With the safetensors library and nothing of ours."""
    folder, whole = KEPT / "checkpoint-2", {}
    for name, record in json.loads((folder / "checkpoint.json").read_text())["files"].items():
        content = (folder / name).read_bytes()
        assert record == {"bytes": len(content), "crc32": [zlib.crc32(content)]}
        if name.startswith("weights-"):
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            places = json.loads(header["__metadata__"]["pieces"])
            for key, piece in load_file(folder / name).items():
                place = places.get(key, {"name": key, "shape": piece.shape, "offset": [0] * piece.ndim})
                block = tuple(slice(at, at + size) for at, size in zip(place["offset"], piece.shape, strict=True))
                whole.setdefault(place["name"], np.full(place["shape"], math.nan, piece.dtype))[block] = piece
    assert whole.keys() == Model().state_dict().keys()
    np.testing.assert_equal(dict(read_weights(folder)), whole)
