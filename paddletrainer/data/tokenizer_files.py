"""The files in which Hugging Face and PaddleNLP keep a tokenizer."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from paddletrainer.data.chat import from_paddlenlp_parts
from paddletrainer.errors import UserError
from paddletrainer.jsonfile import read_json

# vocab.json and merges.txt do not say how text is split into words, and Qwen2 does not split it as GPT-2 does.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")


def has_tokenizer(folder: Path) -> bool:
    """Whether the folder holds a tokenizer in a form that can be read."""
    return (folder / "tokenizer.json").is_file() or all((folder / n).is_file() for n in ("vocab.json", "merges.txt"))


def read_backend(folder: Path) -> tokenizers.Tokenizer:
    if not has_tokenizer(folder):
        raise UserError(
            f"{folder} holds no tokenizer.json, nor vocab.json with merges.txt. "
            "Set tokenizer_name_or_path to a folder or hub model that does."
        )
    try:
        if (folder / "tokenizer.json").is_file():
            return tokenizers.Tokenizer.from_str(_read_text(folder / "tokenizer.json"))
        return _read_vocabulary_and_merges(folder)
    except UserError:
        raise
    except Exception as error:  # tokenizers raises no narrower class.
        raise UserError(f"The tokenizer in {folder} cannot be read: {error}") from None


def read_settings(folder: Path, backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """The tokenizer's settings, with each special token as plain text."""
    settings = _read_settings(folder)
    for name in ("bos_token", "eos_token", "pad_token"):
        if not isinstance(settings.get(name), str | None):
            raise UserError(f"The tokenizer in {folder} sets {name} to {settings[name]!r}. Give the token's text.")
    model = _read_json(folder / "config.json")
    for name in ("bos_token", "eos_token"):
        ids = model.get(f"{name}_id")
        first = ids[0] if isinstance(ids, list) and ids else ids
        if name not in settings and isinstance(first, int) and first >= 0:
            settings[name] = backend.id_to_token(first)
    # tokenizer.json holds the added tokens itself, and auto_map names code that is not saved with it.
    return {key: value for key, value in settings.items() if key not in ("added_tokens_decoder", "auto_map")}


def read_chat_template(path: Path) -> str | None:
    """The template in a `.jinja` or `.json` file, or in the first of a folder's files that holds one."""
    if path.is_dir():
        templates = (read_chat_template(path / name) for name in _TEMPLATE_FILES if (path / name).is_file())
        return next(filter(None, templates), None)
    if path.suffix != ".json":
        return _read_text(path)
    content = _read_json(path)
    template = content.get("chat_template", content if "conversation" in content else None)
    try:
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}["default"]
        return template if template is None or isinstance(template, str) else from_paddlenlp_parts(template)
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} holds a chat template in an unknown form. Give it as one jinja2 text.") from None


def _read_vocabulary_and_merges(folder: Path) -> tokenizers.Tokenizer:
    settings = _read_settings(folder)
    files = str(folder / "vocab.json"), str(folder / "merges.txt")
    byte_level = tokenizers.ByteLevelBPETokenizer(*files, add_prefix_space=bool(settings.get("add_prefix_space")))
    backend = tokenizers.Tokenizer.from_str(byte_level.to_str())
    family = settings.get("tokenizer_class") or _read_json(folder / "config.json").get("model_type", "")
    if family.lower().startswith("qwen"):
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN2_WORDS), behavior="isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([words, as_bytes])
    added = {number: {"content": text} for text, number in _read_json(folder / "added_tokens.json").items()}
    added |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    for number, token in sorted(added.items()):
        flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        if backend.token_to_id(token["content"]) != number:
            raise UserError(f"The added tokens in {folder} leave a gap before id {number}. Supply a tokenizer.json.")
    named = [value for key, value in read_settings(folder, backend).items() if key.endswith("_token")]
    backend.add_special_tokens([t for t in named if isinstance(t, str) and backend.token_to_id(t) is not None])
    return backend


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    return {
        key: value["content"] if isinstance(value, dict) and "content" in value else value
        for key, value in settings.items()
    }


def _read_json(file: Path) -> dict[str, Any]:
    """The file's object, which is empty if there is no such file."""
    return read_json(file) if file.is_file() else {}


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{file} cannot be read as UTF-8 text: {error}") from None
