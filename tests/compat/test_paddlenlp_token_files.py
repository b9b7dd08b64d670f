"""PaddleNLP, in its own environment, reads our token files and writes files that we read, in the same order."""

import json
import subprocess

import numpy as np
import pytest

from paddletrainer.data.corpus import Corpus, TrainingSet
from paddletrainer.data.token_files import TokenFileWriter

PEER = """
import json, sys
import numpy as np
from paddlenlp.data.causal_dataset import build_train_valid_test_datasets
from paddlenlp.data.indexed_dataset import make_builder

random = np.random.RandomState(0)
builder = make_builder("theirs.bin", "mmap", np.uint16)
for number in range(203):
    builder.add_item(random.randint(0, 60000, random.randint(1, 40)))
    if number % 3 != 1:
        builder.end_document()
builder.finalize("theirs.idx")

results = []
for input_dir, count in json.loads(sys.argv[1]):
    samples = build_train_valid_test_datasets(input_dir.split(), "mmap", "80,15,5", [count, 4, 4], 16, 7, True)[0]
    results.append([samples[number]["text"].tolist() for number in range(count)])
json.dump(results, open("samples.json", "w"))
"""
SOURCES = ["./theirs", "./ours", "./older", "0.7 ./theirs 0.3 ./ours", "1 ./ours 1 ./older 1 ./theirs"]
# Part of an epoch, a little of a second one, most of a second one, and many.
CASES = [(input_dir, count) for input_dir in SOURCES for count in (20, 230, 400, 1500)]


@pytest.mark.slow
def test_samples_are_paddlenlps(paddlenlp_python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.RandomState(1)
    lengths = random.randint(1, 40, 97)
    with TokenFileWriter("ours", 150_000) as writer:
        for length in lengths:
            writer.add(random.randint(0, 150_000, length))
            writer.end_document()
    np.save("older_ids.npy", random.randint(0, 60000, lengths.sum()).astype("uint16"))
    np.savez("older_idx.npz", lens=lengths.astype("int32"), docs=np.arange(len(lengths) + 1))

    subprocess.run([paddlenlp_python, "-c", PEER, json.dumps(CASES)], check=True, timeout=300)

    for (input_dir, count), expected in zip(CASES, json.loads((tmp_path / "samples.json").read_text()), strict=True):
        rows = TrainingSet(Corpus(input_dir, "80,15,5", ["training"], 16, 150_000), count, seed=7)
        assert [[*row["input_ids"], row["labels"][-1]] for row in rows] == expected, (input_dir, count)
