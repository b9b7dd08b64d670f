"""The metrics of generated answers, the settings that choose them, and the questions that rows hold."""

import functools
import math
import sys

import numpy as np
import pytest

from paddletrainer.arguments import PdArgumentParser
from paddletrainer.errors import UserError
from paddletrainer.recipes.generation_eval.arguments import GenerationArguments
from paddletrainer.recipes.generation_eval.evaluator import GenerationEvaluator
from paddletrainer.recipes.generation_eval.metrics import BUILT_IN
from paddletrainer.recipes.generation_eval.own_metrics import OwnMetric
from paddletrainer.recipes.generation_eval.questions import closing_tokens, questions_in, split_at_stops
from tests.toy_text import toy_tokenizer

ENGLISH = (
    ["The cat sat on a mat, didn't it?", "It costs $3.50 (about 2_000 yen).", ""],
    ["the cat sat on the mat.", "It costs $3.50, or 2_000 yen.", "No."],
)


def scores(name, predictions, references):
    if library := BUILT_IN[name].library:
        pytest.importorskip(library)
    return BUILT_IN[name](predictions, references)


def evaluator(metrics=None):
    return GenerationEvaluator(
        GenerationArguments(eval_with_do_generation=True, generation_metrics=metrics), toy_tokenizer()
    )


def test_exact_match_ignores_only_reasoning_and_outer_white_space():
    predictions = [" 4\n", "<think>2 and 2</think>\n\n4", "hm\n</think>\n4", "four", "4.", "Yes"]
    references = ["4", "<think>\n\n</think>\n\n4", "4", "4", "4", "yes"]
    assert scores("exact_match", predictions, references) == {"exact_match": 0.5}


def test_reasoning_that_never_ends_is_no_answer():
    pytest.importorskip("sacrebleu")
    assert scores("bleu", ["<think> it is 4"], ["it is 4"]) == {"bleu4": 0}


@pytest.mark.slow
def test_english_gets_the_scores_of_the_libraries_defaults():
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rouge1", "rouge2", "rougeL"])
    rows = [scorer.score(reference, prediction) for prediction, reference in zip(*ENGLISH, strict=True)]
    expected = {kind.lower(): np.mean([row[kind].fmeasure for row in rows]) for kind in rows[0]}
    assert scores("rouge", *ENGLISH) == pytest.approx(expected)
    bleu = pytest.importorskip("sacrebleu").corpus_bleu(ENGLISH[0], [ENGLISH[1]])
    assert 0.1 < scores("bleu", *ENGLISH)["bleu4"] == pytest.approx(bleu.score / 100)


@pytest.mark.slow
def test_chinese_is_scored_by_character():
    """Of the answer's 6 characters 5 are right, and so are 3 of its 5 pairs, 2 of its 4 triples and 1 of 3 fours."""
    texts = ["今天天气很好"], ["今天天气真的好"]
    f1 = {"rouge1": 2 * 5 / (6 + 7), "rouge2": 2 * 3 / (5 + 6), "rougel": 2 * 5 / (6 + 7)}
    assert scores("rouge", *texts) == pytest.approx(f1)
    bleu = math.exp(1 - 7 / 6) * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    assert scores("bleu", *texts) == pytest.approx({"bleu4": bleu})

    mixed = ["用Paddle 3.3训练、很快。"], ["用 Paddle 3.3 训练很快。"]
    bleu = pytest.importorskip("sacrebleu").corpus_bleu(mixed[0], [mixed[1]], tokenize="zh")
    assert scores("bleu", *mixed)["bleu4"] == pytest.approx(bleu.score / 100)
    assert scores("rouge", *mixed) == {"rouge1": 1, "rouge2": 1, "rougel": 1}


@pytest.mark.slow
@pytest.mark.parametrize(("text", "other"), [("Привет мир", "Добрый день"), ("नमस्ते दुनिया", "शुभ दिन"), ("はい", "ええ")])
def test_short_answers_in_any_script_score_one_if_right_and_zero_if_wrong(text, other):
    for name in ("rouge", "bleu"):
        assert set(scores(name, [text], [text]).values()) == {1}
        assert set(scores(name, [other], [text]).values()) == set(scores(name, [""], [text]).values()) == {0}


def test_a_missing_library_is_named_at_once_and_exact_match_needs_none(monkeypatch, caplog):
    for metric in ("rouge", "bleu"):
        monkeypatch.setitem(sys.modules, BUILT_IN[metric].library, None)
    with pytest.raises(UserError, match=r"has bleu, .*paddletrainer\[metrics\]"):
        evaluator("exact_match, bleu")
    assert evaluator("exact_match").metric_names == ("exact_match", "cut_answers") and not caplog.text
    assert evaluator().metric_names == ("exact_match", "cut_answers")
    assert "not scored by rouge and bleu" in caplog.text


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["ROUGE,exact_match"], ["rouge", "exact_match"]),
        (["rougeL", "rouge1", "bleu4"], ["rouge", "bleu"]),
        (["bleu", "my files/score.py:f1"], ["bleu", "my files/score.py:f1"]),
    ],
)
def test_metrics_are_named_as_people_type_them(words, expected):
    argv = ["--eval_with_do_generation", "--generation_metrics", *words]
    assert PdArgumentParser((GenerationArguments,)).parse_command(argv)[0].generation_metrics == expected


@pytest.mark.parametrize(("metrics", "message"), [("rogue", "Did you mean rouge"), ([], "one or more"), (3, "words")])
def test_a_bad_list_of_metrics_is_named(metrics, message):
    with pytest.raises(UserError, match=f"generation_metrics is .*{message}"):
        GenerationArguments(eval_with_do_generation=True, generation_metrics=metrics)


def test_settings_without_effect_are_reported(caplog):
    GenerationArguments(save_generation_output=True, top_k=5)
    GenerationArguments(eval_with_do_generation=True, top_p=0.5)
    assert "no effect: top_k, save_generation_output" in caplog.text and "top_k is 1, which is greedy" in caplog.text


def test_a_function_in_a_file_or_a_module_or_in_python(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside_the_metric.py").write_text("SCALE = 10")
    source = "from beside_the_metric import SCALE\ndef size(answers, _, prompts): return SCALE * len(prompts[0])"
    (tmp_path / "json.py").write_text(source)
    texts = ["ab"], ["ab"], ["why"]
    assert OwnMetric(f"{tmp_path}/json.py:size")(*texts) == {"size": 30}
    assert sys.modules["json"].dumps(1) == "1"
    assert OwnMetric("operator:eq")(*texts) == {"eq": 1}
    assert OwnMetric(lambda a, b: np.float32(0.5))(*texts) == {"score": 0.5}
    assert OwnMetric(functools.partial(lambda a, b, key: {key: np.array([2])}, key="k"))(*texts) == {"k": 2}


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (None, "absent.py:f", "there is no file absent.py"),
        (None, "absent.module:f", "ModuleNotFoundError"),
        ("def f(:", "mine.py:f", "SyntaxError"),
        ("f = 1", "mine.py:f", "has no function 'f'"),
        ("def f(prediction): ...", "mine.py:f", r"f\(prediction\). It must take \(predictions, references\)"),
        ("def f(a, b): return [1, 0]", "mine.py:f", r"f returned \[1, 0\]. It must return one number"),
        ("def f(a, b): pass", "mine.py:f", "f returned None"),
    ],
)
def test_a_bad_function_is_named(tmp_path, monkeypatch, source, name, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(source or "")
    with pytest.raises(UserError, match=message):
        OwnMetric(name)(["a"], ["a"], ["a"])


def packed(*samples):
    """A row of samples whose negative tokens are those of replies."""
    columns = [(np.abs(each[:-1]), [-t if t < 0 else -100 for t in each[1:]], range(len(each) - 1)) for each in samples]
    return dict(
        zip(("input_ids", "labels", "position_ids"), map(np.concatenate, zip(*columns, strict=True)), strict=True)
    )


def listed(questions):
    return [(prompt.tolist(), reference.tolist()) for prompt, reference in questions]


def test_each_reply_of_a_packed_row_is_a_question():
    row = packed([1, 5, -6, -2, 7, -8, -2], [1, -9, -2], [3, 4, -5])
    first, second, third = [([1, 5], [6, 2]), ([1, 5, 6, 2, 7], [8, 2])], [([1], [9, 2])], [([3, 4], [5])]
    assert listed(questions_in([row], pairs=False)) == first + second + third
    assert listed(questions_in([row], pairs=True)) == first + third


def test_a_reference_ends_at_its_stop_token():
    questions = questions_in([packed([1, -6, -2, -7, -2, -9], [1, -3, -8, -4], [1, -8, -3])], pairs=False)
    assert closing_tokens(questions, special_ids={3, 4}) == {4}
    expected = [([1], [6, 2]), ([1, 6, 2], [7, 2]), ([1], [3, 8, 4]), ([1], [8, 3])]
    assert listed(split_at_stops(questions, {2, 4})) == expected
