import numpy as np
import paddle
import pytest

from paddletrainer.errors import UserError
from paddletrainer.models.generation import cache
from paddletrainer.models.generation.decoding import Decoding
from paddletrainer.models.generation.sampling import draw, penalized, sampling_weights
from tests.unit.models import tiny

PROMPTS = [[5, 9, 33, 7, 90, 14, 61, 8, 100, 3], [17], [40, 41, 42]]


def without_a_cache(model, prompt, count):
    tokens, log_probs = list(prompt), []
    for _ in range(count):
        last = tiny.logits(model, [tokens])[0, -1]
        last = last - np.logaddexp.reduce(last)
        tokens.append(int(last.argmax()))
        log_probs.append(last.max())
    return tokens[len(prompt) :], np.mean(log_probs)


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gpt2", "gemma3"])
def test_a_batch_with_a_cache_gives_what_each_prompt_does_without(family, monkeypatch):
    monkeypatch.setattr(cache, "_LEAST_SPARE_SLOTS", 1)  # The cache then grows twice.
    model = tiny.cached(family)
    ids, scores = model.generate(PROMPTS, max_new_tokens=8, eos_token_id=[])
    expected_ids, expected_scores = zip(*(without_a_cache(model, prompt, 8) for prompt in PROMPTS), strict=True)
    assert ids.tolist() == list(expected_ids)
    tiny.assert_close(scores.numpy()[:, 0], expected_scores)


def test_a_cache_grows_into_its_sliding_window_and_then_wraps_around(monkeypatch):
    monkeypatch.setattr(cache, "_LEAST_SPARE_SLOTS", 1)
    model = tiny.cached("mistral")
    count = 2 * model.spec.layers[0].mixer.sliding_window
    ids, scores = model.generate(PROMPTS[1:], max_new_tokens=count, eos_token_id=[])
    expected_ids, expected_score = without_a_cache(model, PROMPTS[1], count)
    assert ids.tolist()[0] == expected_ids
    tiny.assert_close(scores.numpy()[0, 0], expected_score)


def test_a_padded_batch_with_paddlenlps_keywords():
    model = tiny.load()
    model.train()
    ids, mask = paddle.to_tensor([[0, 0, 17], [40, 41, 42]]), paddle.to_tensor([[0, 0, 1], [1, 1, 1]])
    found = model.generate(ids, attention_mask=mask, max_length=3, decode_strategy="greedy_search", num_beams=1)[0]
    assert found.tolist() == model.generate(PROMPTS[1:], max_new_tokens=3).ids.tolist()
    assert model.training


def test_a_row_ends_at_its_stop_token_and_the_batch_with_its_last_row():
    model, prompts = tiny.cached("qwen3"), [[3, 4, 5], [7]]
    second, first = model.generate(prompts, max_new_tokens=6).ids.tolist()
    ids = model.generate(prompts[::-1], max_new_tokens=6, eos_token_id=[first[0], second[2]], pad_token_id=0).ids
    assert ids.tolist() == [[first[0], 0, 0], second[:3]]


def test_learned_positions_end_generation(caplog):
    assert tiny.cached("gpt2").generate([[5] * 126], max_new_tokens=9, eos_token_id=[]).ids.shape == [1, 3]
    assert "positions run out" in caplog.text


def test_a_long_prompt_does_not_end_the_rest_of_its_batch():
    model = tiny.cached("gpt2")
    ids = model.generate([[5] * 126, [7]], max_new_tokens=6, eos_token_id=[], pad_token_id=0).ids.tolist()
    assert ids == [without_a_cache(model, [5] * 126, 3)[0] + [0] * 3, without_a_cache(model, [7], 6)[0]]


def test_a_row_with_a_seed_of_its_own_samples_the_same_in_any_batch():
    def sample(prompts, seeds):
        keywords = {"max_new_tokens": 4, "do_sample": True, "eos_token_id": [], "repetition_penalty": 1.5}
        return tiny.cached("llama").generate(prompts, seed=seeds, **keywords).ids.tolist()

    assert sample(PROMPTS, [3, 4, 5])[1:] == sample(PROMPTS[1:], [4, 5]) != sample(PROMPTS[1:], [5, 4])


def test_a_models_samples_follow_its_softmax():
    model, count = tiny.cached("llama"), 1000
    logits = tiny.logits(model, [[17]])[0, -1].astype(np.float64) / 0.7
    likeliest = np.argsort(-logits)[:5]
    expected = count * np.exp(logits[likeliest] - np.logaddexp.reduce(logits[likeliest]))
    ids = model.generate([[17]] * count, max_new_tokens=1, do_sample=True, temperature=0.7, top_k=5, seed=0).ids
    found = np.bincount(ids.numpy().ravel(), minlength=len(logits))[likeliest]
    assert found.sum() == count
    assert ((found - expected) ** 2 / expected).sum() < 18.5  # Chi-square with 4 degrees of freedom, at p = 0.001.


def test_sampling_follows_the_seed():
    def sample(global_seed, **keywords):
        paddle.seed(global_seed)
        return tiny.cached("llama").generate(PROMPTS, max_new_tokens=3, do_sample=True, **keywords).ids.tolist()

    assert sample(1) == sample(1) != sample(2)
    assert sample(1, seed=5) == sample(2, seed=5)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.65}, [0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"repetition_penalty": 2.0}, [1, 2, 2, 3]),
    ],
)
def test_sampling_draws_from_the_right_distribution(settings, weights):
    """Evenly spaced numbers stand in for random ones, so the counts are exact."""
    decoding, count = Decoding(do_sample=True, **settings), 10 * sum(weights)
    logits = paddle.to_tensor(np.tile(np.log([1.0, 4, 2, 3]), (count, 1)), "float32")
    logits = penalized(logits, paddle.to_tensor([[False, True, False, False]] * count), decoding.repetition_penalty)
    drawn = draw(sampling_weights(logits, decoding), paddle.to_tensor((np.arange(count)[:, None] + 0.5) / count))
    assert np.bincount(drawn.numpy().ravel(), minlength=4).tolist() == [10 * weight for weight in weights]


@pytest.mark.parametrize(
    ("prompts", "keywords", "message"),
    [
        ([[1], []], {}, "one token at least"),
        ([], {}, "input_ids"),
        ([[1]], {"num_beams": 4}, "num_beams to 4.*not implemented"),
        ([[1]], {"typical_p": 0.5}, "does not implement typical_p"),
        ([[1]], {"temperature": 0}, "temperature"),
        ([[1]], {"do_sample": True, "seed": [1, 2]}, "2 items for 1 prompts"),
        ([[1]], {"seed": [-1]}, "seed"),
        ([[1]], {"top_p": 1.5}, "top_p"),
    ],
)
def test_bad_calls_are_named(prompts, keywords, message):
    with pytest.raises(UserError, match=message):
        tiny.cached("llama").generate(prompts, **keywords)
