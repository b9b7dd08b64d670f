"""The settings of `tokenizer_config.json`, in one form that transformers 4 and 5 both read."""

from collections.abc import Mapping
from typing import Any

import tokenizers

from paddletrainer.errors import UserError

Token = str | tokenizers.AddedToken
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# In this order transformers gives ids to the tokens that the vocabulary lacks.
_NAMED = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_UNNAMED, _EXTRA = "additional_special_tokens", "extra_special_tokens"
# Two name code and files that are not saved again. The third cannot be a keyword, so transformers fails on it.
_DROPPED = ("auto_map", "fast_tokenizer_files", "self")


def normalized(stored: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return the settings with each special token as plain text, under the keys of transformers 4.

    Version 4 has a list of unnamed tokens and a mapping of named ones. Version 5 keeps the list under the key of that
    mapping, where version 4 fails on it.
    """
    settings = {key: _as_text(value) for key, value in stored.items() if key not in _DROPPED}
    unnamed: list[Any] = []
    named: dict[str, Any] = {}
    for key in (_UNNAMED, _EXTRA, "model_specific_special_tokens"):
        tokens = settings.pop(key, None) or []
        if isinstance(tokens, dict):
            named |= {name: _as_text(token) for name, token in tokens.items()}
        elif isinstance(tokens, list):
            unnamed += map(_as_text, tokens)
        if not isinstance(tokens, dict | list) or not all(isinstance(t, str) for t in (*unnamed, *named.values())):
            raise UserError(f"{origin} sets {key} to {tokens!r:.80}. Give a list with the text of each token.")
    for name in _NAMED:
        if not isinstance(settings.get(name), str | None):
            raise UserError(f"{origin} sets {name} to {settings[name]!r}. Give the token's text.")
    named |= {name: settings[name] for name in named if isinstance(settings.get(name), str)}
    extra = {name: text for name, text in named.items() if name not in _NAMED}
    groups = {_UNNAMED: list(dict.fromkeys(unnamed)), _EXTRA: extra}
    return settings | named | {key: tokens for key, tokens in groups.items() if tokens}


def special_tokens(settings: Mapping[str, Any]) -> list[str]:
    """Return all special tokens that the normalized settings name."""
    tokens = *map(settings.get, _NAMED), *settings.get(_UNNAMED, ()), *settings.get(_EXTRA, {}).values()
    return list(dict.fromkeys(filter(None, tokens)))


def with_special_tokens(settings: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[dict[str, Any], list[Token]]:
    """Return the settings with the given special tokens, and those tokens in the order in which they get ids."""
    if not isinstance(given, Mapping):
        raise UserError(f'add_special_tokens takes a dict, such as {{"{_UNNAMED}": {given!r:.80}}}.')
    changed, tokens = normalized(settings, "The tokenizer"), []
    for key, value in given.items():
        if key in _NAMED:
            tokens.append(value)
            changed[key] = str(value)
        elif key in (_UNNAMED, _EXTRA) and isinstance(value, list | tuple):
            tokens += value
            changed[_UNNAMED] = list(dict.fromkeys([*changed.get(_UNNAMED, ()), *map(str, value)]))
        else:
            raise UserError(
                f"add_special_tokens got {key!r}: {value!r:.80}. Give a list under {_UNNAMED}, or one token under "
                f"{', '.join(_NAMED)}."
            )
    return changed, tokens


def tokens_around_text(backend: tokenizers.Tokenizer) -> dict[str, bool]:
    """Return whether encoding puts a token before and after a text, under the keys of the settings that ask for it."""
    text = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).encode("a")
    is_added = (backend.post_processor.process(text) if backend.post_processor else text).special_tokens_mask
    return {"add_bos_token": bool(is_added[0]), "add_eos_token": bool(is_added[-1])}


def for_saving(settings: Mapping[str, Any], backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """Return the settings, corrected where they would make transformers tokenize otherwise than `backend` does."""
    added = {
        str(number): {"content": token.content} | {flag: getattr(token, flag) for flag in TOKEN_FLAGS}
        for number, token in sorted(backend.get_added_tokens_decoder().items())
    }
    actual = {"backend": "tokenizers", "added_tokens_decoder": added, **tokens_around_text(backend)}
    corrected = {key: value for key, value in actual.items() if key in settings}
    if hasattr(backend.pre_tokenizer, "add_prefix_space"):  # Version 4 overwrites it with the setting, or with false.
        corrected["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
    # This class makes transformers take tokenizer.json as it is.
    return normalized(settings, "The tokenizer") | corrected | {"tokenizer_class": "PreTrainedTokenizerFast"}


def _as_text(value: Any) -> Any:
    return value["content"] if isinstance(value, dict) and "content" in value else value
