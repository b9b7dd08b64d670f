"""The examples of docs/python.md, with a tiny model in the place of the hub's."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddletrainer import set_seed
from paddletrainer.models import AutoConfig, AutoModelForCausalLM
from tests.test_docs import blocks
from tests.toy_text import TEMPLATE, toy_tokenizer

MODEL = Path("HuggingFaceTB/SmolLM2-135M-Instruct")


def same_adapter(first, second):
    ours, theirs = (load_file(folder / "adapter_model.safetensors") for folder in (first, second))
    return all(np.array_equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.slow
def test_the_notebook_learns_keeps_its_best_checkpoint_and_generates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    set_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", num_hidden_layers=2, initializer_range=0.1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(MODEL)
    toy_tokenizer(TEMPLATE).save_pretrained(MODEL)
    notebook, *others = blocks("python.md", "py")
    assert len(notebook.splitlines()) <= 20
    exec(notebook, names := {})
    assert capsys.readouterr().out.splitlines()[-1] == "['bad']"

    logs = names["trainer"].state.log_history
    scores = {log["global_step"]: log["eval_exact_match"] for log in logs if "eval_exact_match" in log}
    first, best, last = min(scores), max(scores, key=scores.get), max(scores)
    assert scores[first] <= 0.25 and scores[best] == 1.0, "It learns to answer about things that it has not seen."
    assert first < best < last, "Otherwise the choice of a checkpoint would not show."
    assert names["trainer"].state.best_model_checkpoint == f"reviews/checkpoint-{best}"
    assert same_adapter(Path("reviews"), Path(f"reviews/checkpoint-{best}"))
    assert not same_adapter(Path("reviews"), Path(f"reviews/checkpoint-{last}"))

    for block in others:
        exec(block, names)
    assert names["metrics"]["eval_same_initial"] == 1
    assert names["tokenizer"].decode(names["row"]["labels"]) == "good<|end|>"
