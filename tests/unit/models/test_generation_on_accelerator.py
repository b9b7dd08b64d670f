"""What one more token costs on the simulated accelerator: the host's reads, and the copies of the cache."""

import numpy as np
import paddle
import pytest

from paddletrainer.models import AutoConfig
from paddletrainer.models.causal_lm import CausalLM
from paddletrainer.models.generation.cache import KeyValueCache
from paddletrainer.models.unpadding import Samples
from paddletrainer.models.weights.random import random_weights
from tests import simulator
from tests.unit.models import tiny
from tests.unit.models.test_accelerator import on_cpu
from tests.unit.models.test_mixers_on_accelerator import SETTINGS

pytestmark = pytest.mark.simulator

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 0}
PROMPTS = [[5, 9, 33, 7], [17], [40, 41, 42]]
MIXERS = {"attention": "llama", "window": "mistral", "latent": "deepseek_v3", "gated delta": "qwen3_5"}


def build(family, **settings):
    settings |= SETTINGS.get(family, {})
    config = AutoConfig.from_pretrained(tiny.REFERENCE / family, num_hidden_layers=2, **settings)
    model = CausalLM(config)
    model.load_weights(random_weights(config, seed=0))
    return model


def measured(model, prompts, count, **keywords):
    with simulator.measure() as report:
        model.generate(prompts, max_new_tokens=count, eos_token_id=[], **keywords)
    return report


@pytest.mark.parametrize(("family", "keywords"), [("llama", SAMPLING), *((family, {}) for family in MIXERS.values())])
def test_the_host_reads_eight_bytes_a_row_for_each_token(family, keywords):
    model, prompts = build(family), [[token] for token in range(32)]  # Paddle reads whole blocks of 256 bytes.
    measured(model, prompts, 2, **keywords)
    short, long = (measured(model, prompts, count, **keywords) for count in (2, 5))
    assert long.downloads - short.downloads == 3
    assert long.download_bytes - short.download_bytes == 3 * 8 * len(prompts)


def test_a_seed_samples_the_same_tokens_as_on_a_cpu():
    def sample():
        return build("llama").generate(PROMPTS, max_new_tokens=6, **SAMPLING).ids.tolist()

    with on_cpu():
        expected = sample()
    assert sample() == expected


@pytest.mark.parametrize(("window", "slots"), [(None, 1024 + 8), (256, 256)])
def test_a_token_needs_no_second_copy_of_the_cache(window, slots):
    """A copy of the keys alone would add half of the cache to the peak."""
    lengths, heads, width = np.array([1024, 1000]), 2, 64
    cache = KeyValueCache(lengths, 8)

    def attend(samples):
        cache.attend("layer", *[paddle.ones([samples.sum(), heads, width])] * 3, Samples(samples), window)

    empty = paddle.device.memory_allocated()
    attend(lengths)
    size = paddle.device.memory_allocated() - empty
    assert size == pytest.approx(2 * len(lengths) * heads * slots * width * 4, rel=0.05)
    with simulator.measure() as report:
        for _ in range(8):
            cache.advance()
            attend(np.ones(2, np.int64))
    assert report.peak_bytes - empty < 1.1 * size


@pytest.mark.parametrize("family", MIXERS.values(), ids=MIXERS)
def test_the_layers_of_a_model_keep_their_memory_from_token_to_token(family, monkeypatch):
    places, advance = [], KeyValueCache.advance

    def noting(cache):
        states = [state.shape for states in cache.recurrent.values() for state in states]
        places.append(([held.data_ptr() for pair in cache._layers.values() for held in pair], states))
        advance(cache)

    monkeypatch.setattr(KeyValueCache, "advance", noting)
    build(family).generate(PROMPTS, max_new_tokens=5, eos_token_id=[])
    assert places[0][0] and places == places[:1] * 4
