"""Several data sets with weights. PaddleFormers made the recorded answers: see ask_paddleformers_rows.py."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddletrainer import cli
from paddletrainer.data.loading.order import Batching, GlobalBatchSampler
from paddletrainer.data.tuning.mixing import RowMixture
from paddletrainer.errors import UserError
from paddletrainer.recipes.dpo import DPO
from paddletrainer.recipes.dpo.pairs import ScoredPairs
from tests.toy_text import write_rows
from tests.tuning_runs import PAIRS, command, history, run, workspace
from tests.unit.data import ask_paddleformers_rows as peer
from tests.unit.data.chosen_rows import named, prepared, prompts

BOTH = {"train_dataset_path": "a.jsonl, b.jsonl"}
ORDER = ["a0", "b0", "a3", "b1"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(workspace(tmp_path))
    write_rows(tmp_path / "a.jsonl", named("a", 6))
    write_rows(tmp_path / "b.jsonl", named("b", 2))
    return tmp_path


def mixed(folder, strategy, weights="1,1", **settings):
    return prepared(folder, **BOTH, mix_strategy=strategy, train_dataset_prob=weights, **settings)["train"]


@pytest.mark.parametrize(("strategy", "weights"), peer.MIXTURES)
@pytest.mark.slow
def test_an_epoch_has_the_rows_of_paddleformers(folder, strategy, weights):
    for letter, size in peer.SIZES.items():
        write_rows(folder / f"{letter}.jsonl", named(letter, size))
    rows = mixed(folder, strategy, weights, num_samples_each_epoch=peer.POOL)
    ours = Counter(name[0] for name in prompts(rows)[: rows.rows_per_epoch])
    for letter, theirs in json.loads(peer.RECORDED.read_text())["epochs"][f"{strategy} {weights}"].items():
        # It interleaves by chance, so the data set that does not end the epoch gives only about its share.
        is_by_chance = strategy.startswith("interleave") and theirs != peer.SIZES[letter]
        assert ours[letter] == pytest.approx(theirs, rel=0.1 if is_by_chance else 0)


@pytest.mark.parametrize(
    ("strategy", "order", "report"),
    [
        ("concat", "a0 a1 a2 a3 a4 a5 b0 b1", "weights in train_dataset_prob are not used"),
        ("interleave_under", "a0 b0 a1 b1 a2 b0 a3 b1 a4 b0 a5 b1", "a.jsonl, so it takes 3 epochs to read its 6"),
        ("interleave_over", "a0 b0 a1 b1 a2 b0 a3 b1 a4 b0 a5 b1", "its 2 rows are repeated 3.00 times"),
        ("random", "a0 b0 a1 b1 a2 b0 a3 b1 a4 b0 a5 b1", "random takes 6 rows (50.0% of an epoch) from a.jsonl"),
    ],
)
def test_what_a_strategy_takes_is_reported_also_from_the_cache(folder, caplog, strategy, order, report):
    assert prompts(mixed(folder, strategy, random_shuffle=False)) == order.split()
    assert report in caplog.text
    caplog.clear()
    mixed(folder, strategy, random_shuffle=False)
    assert strategy == "concat" or report in caplog.text


@given(
    st.lists(st.tuples(st.integers(1, 40), st.floats(0.05, 1)), min_size=1, max_size=4),
    st.sampled_from([("interleave_under", None), ("interleave_over", None), ("random", 1), ("random", 97)]),
)
def test_shares_are_exact_and_no_row_repeats_before_the_others(data_sets, kind):
    (sizes, weights), (strategy, rows) = zip(*data_sets, strict=True), kind
    mixture = RowMixture(strategy, weights, rows, seed=3)
    draws = mixture.draws("abcd", sizes)
    passes = np.divide(draws, sizes)
    assert {"interleave_under": passes.max() == 1, "interleave_over": passes.min() == 1}.get(
        strategy, sum(draws) == rows
    )
    assert np.abs(draws - np.divide(weights, sum(weights)) * sum(draws)).max() <= 2
    epochs = mixture.order(sizes, draws).reshape(-1, sum(draws))
    for count in range(1, len(epochs) + 1):
        uses = np.split(np.bincount(epochs[:count].ravel(), minlength=sum(sizes)), np.cumsum(sizes)[:-1])
        assert [each.sum() for each in uses] == [count * each for each in draws]
        assert all(np.ptp(each) <= 1 for each in uses)
    for each, sentence in zip(uses, mixture.describe("abcd"[: len(sizes)], sizes), strict=True):
        assert f"so {(each == 0).sum()} of its" in sentence if 0 in each else "never" not in sentence


@pytest.mark.parametrize("packing", [{}, {"zero_padding": True, "max_length": 13}])
def test_each_epoch_goes_on_where_the_last_one_ended(folder, packing):
    rows = mixed(folder, "random", "2,1", num_samples_each_epoch=3, **packing)
    sampler, epochs = GlobalBatchSampler(len(rows), Batching(2), 1, rows.rows_per_epoch), []
    for epoch in range(4):
        sampler.set_epoch(epoch)
        epochs.append(sorted(prompts(rows[index] for batch in sampler for index in batch)))
    assert ["".join(name[0] for name in names) for names in epochs] == ["aab"] * 4
    assert len({name for names in epochs[:3] for name in names}) == 8
    assert epochs[3] == epochs[0]


def test_dpo_scores_and_trains_the_pairs_of_later_epochs(folder, monkeypatch):
    seen, read = set(), ScoredPairs.__getitem__

    def watched(pairs, index):
        if not np.isnan((row := read(pairs, index))["reference"]).any():
            seen.add(index)
        return row

    monkeypatch.setattr(ScoredPairs, "__getitem__", watched)
    mixture = {"mix_strategy": "random", "num_samples_each_epoch": 2, "packing": False}
    output = run("dpo", folder, **mixture, max_steps=-1, num_train_epochs=3)
    assert seen == set(range(6))
    assert len(losses := history(output, "loss")) == 3 and np.isfinite(losses).all()


def test_the_length_of_an_epoch_is_part_of_the_digest(folder):
    short, long = (mixed(folder, "random", num_samples_each_epoch=count) for count in (4, 12))
    assert prompts(short) == prompts(long)
    assert short.digest != long.digest


def test_the_seed_chooses_the_rows_and_always_the_same_ones(folder):
    """A resumed run relies on this order, also after an upgrade."""
    first, second = (prompts(mixed(folder, "interleave_under", seed=seed)) for seed in (1, 2))
    assert first[:4] == ORDER
    assert second != first


def test_a_repeated_row_is_stored_once_and_packed_anew(folder):
    plain = mixed(folder, "concat")
    rows = mixed(folder, "random", num_samples_each_epoch=1001, zero_padding=True, max_length=9)
    assert (rows.folder / "tokens.bin").read_bytes() == (plain.folder / "tokens.bin").read_bytes()
    assert (len(rows), len(prompts(rows))) == (501, 1001)
    row = pickle.loads(pickle.dumps(rows))[0]
    assert row["position_ids"].tolist() == [0, 1, 2, 3] * 2
    assert row["labels"].tolist() == plain[0]["labels"].tolist() * 2
    (rows.folder / "spans.bin").unlink()
    assert mixed(folder, "random", num_samples_each_epoch=1001, zero_padding=True, max_length=9).digest == rows.digest


def test_the_two_answers_of_a_pair_stay_together(folder):
    write_rows(folder / "a.jsonl", PAIRS[:3])
    write_rows(folder / "b.jsonl", PAIRS[3:4])
    plain, rows = (mixed(folder, name, kind=DPO, packing=False, lazy=True) for name in ("concat", "interleave_over"))
    assert [str(row) for row in rows] == [str(plain[index]) for index in (0, 3, 1, 3, 2, 3)]


def test_an_evaluation_reads_every_row_once(folder, caplog):
    dev = {"eval_dataset_path": "a.jsonl,rows/dev.json,b.jsonl", "eval_dataset_prob": "0.9,0,0.1", "do_eval": True}
    rows = prepared(folder, **BOTH, **dev, mix_strategy="interleave_under")["dev"]
    assert len(rows) == len(set(prompts(rows))) == 8
    assert "weights in eval_dataset_prob are not used" in caplog.text
    assert "weight in eval_dataset_prob is 0: rows/dev.json" in caplog.text


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("1.0", "train_dataset_prob is 1, but the train data sets are a.jsonl, b.jsonl. Give one weight for each"),
        ("1,1e-12", "makes an epoch of 2,000,000,000,002 rows, and the limit is 100,000,000"),
        *((weights, "it must be a weight for each data set") for weights in ("0,0", "1,-1", "1,nan", "inf,1", "a,b")),
    ],
)
def test_bad_weights(folder, weights, message):
    with pytest.raises(UserError, match=message):
        mixed(folder, "interleave_over", weights)


def test_an_empty_data_set_cannot_have_a_share(folder):
    write_rows(folder / "b.jsonl", [])
    with pytest.raises(UserError, match=r"b\.jsonl has no rows to learn from"):
        mixed(folder, "random")


def test_check_counts_the_mixture(folder, capsys):
    words = command("finetune", folder, **BOTH, max_steps=-1, num_train_epochs=2, mix_strategy="interleave_over")
    assert cli.main(["check", *words]) == 0
    report = capsys.readouterr().out
    assert "repeated 3.00 times" in report
    assert [line.split() for line in report.splitlines() if line.startswith("steps")] == [["steps", "6"]]
