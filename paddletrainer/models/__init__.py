"""Decoder-only language models. Paddle is imported only when a model is built."""

from pathlib import Path

from paddletrainer.models import lora
from paddletrainer.models.auto import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.lora.config import LoRAConfig
from paddletrainer.models.specs.recompute import RecomputePlan

__all__ = [
    "AutoConfig",
    "AutoModelForCausalLM",
    "AutoModelForSequenceClassification",
    "AutoTokenizer",
    "DecoderConfig",
    "LoRAConfig",
    "RecomputePlan",
    "lora",
]

# Pickles of a config name the modules in which its classes stood when they were written.
__path__.append(str(Path(__file__).parents[1] / "compat" / "model_paths"))
