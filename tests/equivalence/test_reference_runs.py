"""The same global batch gives PyTorch's losses, gradient norms and final model on every layout."""

import pytest

from tests.equivalence.decoder_runs import FAMILIES, REFERENCE, assert_reference_run, rows_of, train
from tests.equivalence.layouts import run_on, sweep

UNTIED, TIED = "llama", "llama3-tied"
# Between them, these have every kind of layer. The other families repeat those.
DISTINCT_FAMILIES = (TIED, "gpt2", "gemma3", "qwen3_5", "deepseek_v3", "qwen3_moe-balanced")
CASES = [
    (UNTIED, "dp2"),
    (TIED, "dp2+x2+release+recompute+main_grad"),
    (UNTIED, "stage1+x2+release"),
    (TIED, "stage1+recompute+scaled"),
    (UNTIED, "stage2+main_grad"),
    (TIED, "stage2+x4+release+recompute"),
    (UNTIED, "stage3+x2+release+recompute"),
    (TIED, "stage3+main_grad"),
    (UNTIED, "tp2"),
    (TIED, "tp2+x2+loader+release+recompute+scaled"),
    (UNTIED, "tp2+sp+x4+recompute+main_grad"),
    (TIED, "tp2+sp+loader"),
    (UNTIED, "pp2"),
    (TIED, "pp2+x4+loader+release+recompute+main_grad"),
    (UNTIED, "pp4+x8+release+scaled"),
    (TIED, "pp4+x2+loader"),
    (UNTIED, "dp2+stage2+x2+main_grad"),
    (TIED, "stage1+tp2+sp+release"),
    (UNTIED, "stage2+tp2+sp+x2"),
    (TIED, "stage3+tp2+loader"),
    (TIED, "stage1+pp2+x2+sharding_first+scaled"),
    *((family, "tp2+pp2+x2") for family in DISTINCT_FAMILIES),
    *sweep(*((family, "tp2+pp2+x2") for family in FAMILIES if family not in DISTINCT_FAMILIES)),
    *sweep((UNTIED, "dp2+tp2+pp2+x2+loader+recompute")),
    (TIED, "stage1+tp2+sp+pp2+x2+release+main_grad"),
]


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_the_reference_run(family, layout, tmp_path):
    results = run_on(layout, train, REFERENCE / family, tmp_path, rows=rows_of(family))
    assert_reference_run(results, family, tmp_path)
