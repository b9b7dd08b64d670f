"""Continues a batch of prompts, one token at a time. All processes that hold the model must make the same call."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import paddle

from paddletrainer.errors import UserError
from paddletrainer.models.generation.cache import KeyValueCache
from paddletrainer.models.generation.decoding import Decoding
from paddletrainer.models.generation.sampling import TokenChooser
from paddletrainer.models.kernels.precision import computing
from paddletrainer.models.layers.head import HeadOutput
from paddletrainer.models.specs.rope import LongRope
from paddletrainer.models.unpadding import Tokens
from paddletrainer.monitoring import messages

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM


class Generated(NamedTuple):
    #: The new tokens of each row, without the prompt. A row that has ended is filled with the pad id.
    ids: paddle.Tensor
    #: The mean log-probability of each row's new tokens, in the shape [rows, 1].
    scores: paddle.Tensor


class Continuation(NamedTuple):
    #: The new tokens of one row, with its stop token if it reached one.
    ids: list[int]
    #: Their mean log-probability.
    score: float
    #: Whether the row ended at a length limit, and not at a stop token.
    is_cut: bool

    @property
    def text_ids(self) -> list[int]:
        return self.ids if self.is_cut else self.ids[:-1]


def generate(model: "CausalLM", input_ids: Any, attention_mask: Any = None, **keywords: Any) -> Generated:
    """Continue `input_ids`, which is a padded batch with its mask, or a list of prompts of any lengths."""
    position_ids = keywords.pop("position_ids", None)
    decoding = Decoding.of(keywords)
    rows = continue_prompts(model, decoding, input_ids, attention_mask, position_ids)
    ids = np.full((len(rows), max(len(row.ids) for row in rows)), _special_ids(model, decoding)[1])
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row.ids)] = row.ids
    return Generated(paddle.to_tensor(ids), paddle.to_tensor([[row.score] for row in rows], "float32"))


def continue_prompts(
    model: "CausalLM",
    decoding: Decoding,
    input_ids: Any,
    attention_mask: Any = None,
    position_ids: Any = None,
    gives_up: Callable[[], bool] = lambda: False,
) -> list[Continuation]:
    """Do the work of `generate`, and return the rows without padding.

    `gives_up` is asked before each token, and cuts all rows. The processes that hold the model must agree on it.
    """
    tokens = prompts = _prompts(model, input_ids, position_ids, attention_mask)
    lengths = np.bincount(prompts.owners)
    positions = prompts.positions[np.cumsum(lengths) - 1]
    stop_ids, pad_id = _special_ids(model, decoding)
    limits = _token_limits(model, decoding, positions)
    chooser = TokenChooser(decoding, _seeds(model, decoding, len(lengths)), prompts, model.config.vocab_size)
    ids = np.full((len(lengths), limits.max()), pad_id)
    totals, counts, has_stopped = np.zeros(len(ids)), np.zeros(len(ids), np.int64), np.zeros(len(ids), bool)
    cache = KeyValueCache(lengths, ids.shape[1])
    with _evaluation_mode(model):
        for step in itertools.count():
            is_open = ~has_stopped & (step < limits) & (not gives_up())
            if _all_have_ended(model, is_open):
                break
            if not is_open.any():  # This pass only serves the other ranks.
                _next_logits(model, model.flatten([[pad_id]], whole=True), KeyValueCache(np.ones(1, np.int64), 0))
                continue
            if step and _outdates_keys(model, positions[is_open] + step):
                tokens, cache = _continued(model, prompts, ids[:, :step]), KeyValueCache(lengths + step, ids.shape[1])
            elif step:  # A row that has ended stays at its last position, which the model is sure to have.
                new_positions = positions + np.minimum(step, limits - 1)
                tokens = model.flatten(ids[:, [step - 1]], new_positions[:, None], whole=True)
                cache.advance()
            chosen, log_probs = chooser.choose(_next_logits(model, tokens, cache))
            ids[is_open, step] = chosen[is_open]
            totals += np.where(is_open, log_probs, 0)
            counts += is_open
            has_stopped |= is_open & np.isin(chosen, stop_ids)
    return [
        Continuation(row[:count].tolist(), float(score), not stopped)
        for row, count, score, stopped in zip(ids, counts, totals / np.maximum(counts, 1), has_stopped, strict=True)
    ]


def _prompts(model: "CausalLM", input_ids: Any, position_ids: Any, attention_mask: Any) -> Tokens:
    if isinstance(input_ids, list | tuple) and attention_mask is None and all(np.ndim(row) == 1 for row in input_ids):
        lengths = np.array([len(row) for row in input_ids], np.int64)
        attention_mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
        input_ids = [[*map(int, row)] + [0] * (attention_mask.shape[1] - len(row)) for row in input_ids]
    tokens = model.flatten(input_ids, position_ids, attention_mask, whole=True)
    rows = tokens.places // max(tokens.shape[1], 1)
    if not len(rows) or tokens.sample_count != tokens.shape[0] or (rows != tokens.owners).any():
        raise UserError("generate needs one prompt in each row of input_ids, and one token at least in each prompt.")
    return tokens


def _outdates_keys(model: "CausalLM", new_positions: np.ndarray) -> bool:
    """When a row outgrows the original length of LongRoPE, all its tokens take other frequencies."""
    return isinstance(rope := model.config.rope, LongRope) and rope.original_length in new_positions


def _continued(model: "CausalLM", prompts: Tokens, new_ids: np.ndarray) -> Tokens:
    """Return the prompts with their new tokens."""
    count, lengths = len(prompts.owners), np.bincount(prompts.owners)
    is_prompt = np.arange(lengths.max()) < lengths[:, None]
    ids, positions = np.zeros((2, *is_prompt.shape), np.int64)
    ids[is_prompt], positions[is_prompt] = prompts.ids[:count], prompts.positions[:count]
    new_positions = prompts.positions[np.cumsum(lengths) - 1, None] + np.arange(1, new_ids.shape[1] + 1)
    pairs = (ids, new_ids), (positions, new_positions), (is_prompt, np.ones(new_ids.shape, bool))
    return model.flatten(*map(np.hstack, pairs), whole=True)


def _special_ids(model: "CausalLM", decoding: Decoding) -> tuple[np.ndarray, int]:
    def first_given(name: str) -> Any:
        candidates = getattr(decoding, name), model.config.generation.get(name), getattr(model.config, name)
        return next((np.ravel(value) for value in candidates if value is not None), np.array([], np.int64))

    stop_ids = first_given("eos_token_id")
    usable = (int(i) for i in (*first_given("pad_token_id"), *stop_ids) if 0 <= i < model.config.vocab_size)
    return stop_ids, next(usable, 0)


def _seeds(model: "CausalLM", decoding: Decoding, rows: int) -> list[Any]:
    """Return a seed for each row. Greedy decoding needs none, and does not draw from Paddle's generator."""
    seed = decoding.seed
    if not decoding.do_sample:
        return []
    if isinstance(seed, Sequence):
        if len(seed) != rows:
            raise UserError(f"seed has {len(seed)} items for {rows} prompts. Give one number, or one for each prompt.")
        return list(seed)
    if seed is None:
        seed = model.topology.model.broadcast_object(paddle.randint(0, 2**31 - 1).item())
    return np.random.SeedSequence(seed).spawn(rows)


def _token_limits(model: "CausalLM", decoding: Decoding, last_positions: np.ndarray) -> np.ndarray:
    """Return how many tokens each row may add. A model with learned positions cannot go past its last position."""
    limits, positions = np.full(len(last_positions), decoding.max_new_tokens), model.config.max_position_embeddings
    if model.config.rope is not None or (last_positions + limits <= positions).all():
        return limits
    messages.warn_once(f"Generation stops before max_new_tokens where the model's {positions} positions run out.")
    return np.minimum(limits, positions - last_positions)


def _all_have_ended(model: "CausalLM", is_open: np.ndarray) -> bool:
    """Ranks with other prompts may gather weights from this one, or send it tokens. Then all must end together."""
    topology = model.topology
    if topology.layout.sharding_stage < 3 and topology.layout.expert == 1:
        return not is_open.any()
    group = topology.stage if topology.layout.expert > 1 else topology.sharding
    return not group.gather_numbers([float(is_open.any())]).any()


def _next_logits(model: "CausalLM", tokens: Tokens, cache: KeyValueCache) -> paddle.Tensor:
    """Run the pipeline stages in turn. Each stage broadcasts its result to the other pipeline ranks."""
    pipeline, backbone = model.topology.pipeline, model.model
    result = None
    with computing(model.dtype) as dtypes:
        for stage in range(backbone.stage_count):
            if stage in backbone.stages:
                result = backbone(stage, result, tokens, dtypes, cache)
                if stage == backbone.stage_count - 1:
                    result = model.lm_head(result, tokens, HeadOutput.NEXT_LOGITS)
            result = pipeline.broadcast_object(result, stage % pipeline.size)
    return result


@contextlib.contextmanager
def _evaluation_mode(model: paddle.nn.Layer) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with paddle.no_grad():
            yield
    finally:
        if was_training:
            model.train()
