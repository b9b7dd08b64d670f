"""The `ref_model` that a script gives to `DPOTrainer`."""

import os
from typing import Any

from paddletrainer.errors import UserError
from paddletrainer.models import AutoModelForCausalLM
from paddletrainer.models.causal_lm import CausalLM


def load_reference(given: Any, args: Any) -> CausalLM:
    """Return the model, after checking that the run can use it."""
    if args.reference_free:
        raise UserError(f"ref_model is given, but this {args.loss_type} loss is reference_free. Remove one of them.")
    if args.layout.pipeline > 1:
        raise UserError("ref_model cannot run under pipeline parallel. Remove it, so that the model is its reference.")
    if isinstance(given, str | os.PathLike):
        given = AutoModelForCausalLM.from_pretrained(given)
    if not isinstance(given, CausalLM):
        raise UserError(f"ref_model is a {type(given).__name__}. Give a model of AutoModelForCausalLM, or its name.")
    return given


def check_same_tokens(reference: CausalLM, model: CausalLM) -> None:
    if reference.config.vocab_size != model.config.vocab_size:
        raise UserError(
            f"ref_model has {reference.config.vocab_size} token ids, but the model has {model.config.vocab_size}. "
            "Both read the same tokens, so give models with the same vocabulary."
        )
