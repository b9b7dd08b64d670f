"""The files of a checkpoint, and which of them each use needs. Users' stored runs depend on every name here."""

from fnmatch import fnmatchcase
from pathlib import Path

from paddletrainer.state import TRAINER_STATE_NAME

MANIFEST = "checkpoint.json"
RUN = "run.json"
ARGUMENTS = "training_args.json"
INDEX = "model.safetensors.index.json"
OVERWRITTEN = "overwritten"
PLAIN_WEIGHTS = "model_state.pdparams"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
CONFIGS = ("config.json", ADAPTER_CONFIG)
GENERATION_CONFIG = "generation_config.json"

# Each rank has a safetensors file for each of these parts, unless it has nothing to put there.
WEIGHTS, OPTIMIZER, STATE = "weights", "optimizer", "state"
# The names of tensors in the last two parts begin with these prefixes.
MASTER, SLOT = "master/", "slot/"
OUTSIDE_MODEL, CALLBACK, ARRAY = "outside_model/", "callback/", "array/"

_RANK = "[0-9]" * 5
_FOR_OTHER_TOOLS = (ARGUMENTS, INDEX, *CONFIGS, GENERATION_CONFIG, ADAPTER_WEIGHTS)
# What the adapter classes of PaddleNLP and PaddleFormers write.
FOREIGN_ADAPTERS = ("lora", "prefix", "lokr", "vera")
FOREIGN_ADAPTER_CONFIGS = tuple(f"{kind}_config.json" for kind in FOREIGN_ADAPTERS)
FOREIGN_ADAPTER_WEIGHTS = tuple(f"{kind}_model_state.pdparams" for kind in FOREIGN_ADAPTERS)
_FOREIGN_ADAPTER_PATTERNS = (
    *FOREIGN_ADAPTER_CONFIGS,
    *FOREIGN_ADAPTER_WEIGHTS,
    "peft_model*.safetensors*",
    "pre_caches.npy",
    "saved_signal_*",
)
_TOKENIZER_PATTERNS = (
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "*chat_template*",
    "sentencepiece*",
    "spiece.model",
)


def rank_file(part: str, rank: int, suffix: str = ".safetensors") -> str:
    return f"{part}-{rank:05d}{suffix}"


def rank_files(folder: Path, part: str) -> list[Path]:
    return sorted(folder.glob(f"{part}-{_RANK}.safetensors"))


def is_needed_to_resume(name: str) -> bool:
    """The user's own files count as needed, because an override of `_load_from_checkpoint` may read them."""
    return not (name in _FOR_OTHER_TOOLS or is_foreign_adapter_file(name) or is_tokenizer_file(name))


def is_needed_to_load(name: str) -> bool:
    """Return whether a Trainer needs the file to load only the weights."""
    return is_weights_file(name) or is_users_file(name)


def is_users_file(name: str) -> bool:
    return is_needed_to_resume(name) and not is_training_file(name)


def is_weights_file(name: str) -> bool:
    return is_rank_file(name, WEIGHTS)


def is_training_file(name: str) -> bool:
    """Return whether the file belongs to the checkpoint format itself, and so to no saved model."""
    return is_rank_file(name, WEIGHTS, OPTIMIZER, STATE) or name in (MANIFEST, RUN, TRAINER_STATE_NAME)


def is_foreign_adapter_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _FOREIGN_ADAPTER_PATTERNS)


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _TOKENIZER_PATTERNS)


def is_rank_file(name: str, *parts: str) -> bool:
    return any(fnmatchcase(name, f"{part}-{_RANK}.*") for part in parts)
