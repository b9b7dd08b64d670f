"""`check`'s figures against Paddle's allocator."""

import pytest

from tests.benchmarks.memory_estimate import BFLOAT16, LARGE, compare, compare_on_simulator, fullest
from tests.equivalence.layouts import run_on, sweep

SHAPE = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 4, "vocab_size": 1001}
LLAMA = {"model_type": "llama", "intermediate_size": 384, "num_key_value_heads": 2, **SHAPE}
TIED = {"model_type": "gpt2", "max_position_embeddings": 64, "resid_pdrop": 0, "attn_pdrop": 0, **SHAPE}


@pytest.mark.parametrize(
    ("layout", "settings", "lora_rank"),
    [
        ("stage1", TIED, 0),
        ("stage2+recompute", LLAMA, 0),
        ("stage3", LLAMA, 0),
        ("tp2+sp", LLAMA, 32),
        ("tp2+pp2", TIED, 0),
    ],
)
def test_the_estimate_is_near_the_measured_run(layout, settings, lora_rank, tmp_path):
    ranks = run_on(f"{layout}+x2+release", compare, tmp_path, settings, lora_rank, length=64)
    measured, estimated = max(ranks, key=lambda rank: rank[0]["total"])
    for name in ("weights", "gradients", "optimizer"):
        assert estimated[name] == pytest.approx(measured[name], rel=0.1), name
    assert estimated["total"] == pytest.approx(measured["total"], rel=0.15)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("case", "precision", "changes"),
    [
        ("one", "O1", {}),
        ("one", "O2", {}),
        ("one", "O2 master_grad", {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True}),
        ("one+recompute", "O2", {}),
        ("one+recompute", "O2 master_grad", {}),
        ("one+lora", "O2", {}),
        ("one+recompute+lora", "O2 master_grad", {}),
        ("stage2", "O2", {}),
        ("stage3+recompute", "O2 master_grad", {}),
        ("tp2+sp+lora", "O2", {}),
        ("pp2", "O2 master_grad", {}),
    ],
)
def test_the_estimate_is_within_a_tenth_in_bfloat16(case, precision, changes):
    measured, estimated = fullest(case, compare_on_simulator, LARGE | changes, 4096, **BFLOAT16[precision])
    assert estimated["total"] == pytest.approx(measured["total"], rel=0.1)
    # Weights and optimizer state are easy to count, so they must not hide an error in the rest.
    assert estimated["activations"] == pytest.approx(measured["activations"], rel=0.1)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "variant",
    [
        {"use_dora": True, "lora_dropout": 0.1},
        *sweep({"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["q_proj", "v_proj"]}),
    ],
)
def test_the_variants_of_lora_are_estimated_as_well(variant):
    measured, estimated = fullest("one+lora", compare_on_simulator, LARGE, 4096, variant=variant, **BFLOAT16["O2"])
    for name in ("weights", "optimizer", "activations", "total"):
        assert estimated[name] == pytest.approx(measured[name], rel=0.1), name
