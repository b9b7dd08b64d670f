"""A model folder's tokenizer, read by the `tokenizers` library. Nothing in the folder is run as code."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import tokenizers

from paddletrainer.data.chat import ChatTemplate
from paddletrainer.data.tokenizer import batches
from paddletrainer.data.tokenizer.batches import BatchEncoding, checked_side
from paddletrainer.data.tokenizer.files import read_backend, read_settings
from paddletrainer.data.tokenizer.settings import Token, for_saving, with_special_tokens
from paddletrainer.data.tokenizer.templates import DEFAULT, TEMPLATE_FILES, as_setting, by_name, read_chat_templates
from paddletrainer.errors import UserError

SelfTokenizer = TypeVar("SelfTokenizer", bound="Tokenizer")

_SUPERSEDED_FILES = ("special_tokens_map.json", "added_tokens.json", *TEMPLATE_FILES)
_TOKEN_ATTRIBUTES = ("bos_token", "eos_token", "pad_token")
_BATCH_KEYWORDS = ("padding", "truncation", "max_length", "pad_to_multiple_of", "padding_side", "return_tensors")
_NO_LIMIT = 10**20  # transformers stores a number above this for a tokenizer without a limit.


class Tokenizer:
    """Text to token ids and back. `settings` are those of `tokenizer_config.json`, such as `eos_token`."""

    #: If false, replies are trained without their reasoning, after prompts that turn it off. It is not saved.
    trains_reasoning = True

    def __init__(self, backend: tokenizers.Tokenizer, **settings: Any) -> None:
        backend.no_padding()
        backend.no_truncation()
        if "split_special_tokens" in settings:
            backend.encode_special_tokens = bool(settings["split_special_tokens"])
        self.backend = backend
        #: The source of each chat template, by its name: "default", "tool_use", or any other.
        self.chat_templates = by_name(settings.pop("chat_template", None))
        self._compiled: dict[str, ChatTemplate] = {}
        self.padding_side: str = settings.get("padding_side", "right")
        self.truncation_side: str = settings.get("truncation_side", "right")
        #: The length to which `truncation=True` cuts a text if there is no `max_length`.
        self.model_max_length: int = settings.get("model_max_length") or _NO_LIMIT
        self.bos_token: str | None = settings.get("bos_token")
        self.eos_token: str | None = settings.get("eos_token")
        self.pad_token: str | None = settings.get("pad_token")
        self._settings = settings

    @classmethod
    def from_pretrained(cls: type[SelfTokenizer], folder: str | Path) -> SelfTokenizer:
        folder = Path(folder).expanduser()
        backend = read_backend(folder)
        settings = read_settings(folder, backend) | {"chat_template": read_chat_templates(folder)}
        # transformers 5 writes a setting that has the name of this class's first parameter.
        tokenizer = cls(backend, **{key: value for key, value in settings.items() if key != "backend"})
        if "backend" in settings:
            tokenizer._settings["backend"] = settings["backend"]
        return tokenizer

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the files that this class and transformers read."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        settings = json.dumps(self._current_settings(), indent=2, ensure_ascii=False)
        (folder / "tokenizer_config.json").write_text(settings + "\n", encoding="utf-8")
        self.remove_stale_files(folder)

    def remove_stale_files(self, folder: str | Path) -> None:
        """Remove the files of an earlier tokenizer that would override what `save_pretrained` wrote in the folder."""
        for file in [file for pattern in _SUPERSEDED_FILES for file in Path(folder).glob(pattern)]:
            file.unlink(missing_ok=True)

    def __len__(self) -> int:
        return self.backend.get_vocab_size()

    def __call__(
        self,
        text: str | Sequence[str],
        add_special_tokens: bool = True,
        *,
        text_pair: str | Sequence[str] | None = None,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        **pad_keywords: Any,
    ) -> BatchEncoding:
        """Return `input_ids` and `attention_mask` of one text or of several. `pad` has the other keywords.

        Truncation keeps the special tokens. As in transformers, `max_length` alone switches it on.
        """
        if isinstance(add_special_tokens, str | Sequence):  # In transformers, the second place is that of `text_pair`.
            text_pair, add_special_tokens = add_special_tokens, True
        if truncation is None and max_length is not None and not batches.padding_strategy(padding):
            truncation = True
        with self._truncating(batches.truncation_strategy(truncation), max_length, text_pair, add_special_tokens):
            rows = self.encode_batch(_texts(text, text_pair), add_special_tokens)
        batch = self.pad({"input_ids": rows}, padding, max_length, **pad_keywords)
        is_flat = isinstance(text, str) and not pad_keywords.get("return_tensors")
        return BatchEncoding({key: column[0] for key, column in batch.items()}) if is_flat else batch

    def pad(
        self,
        encoded_inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        padding: bool | str = True,
        max_length: int | None = None,
        *,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_attention_mask: bool | None = None,
        return_tensors: str | None = None,
    ) -> BatchEncoding:
        """Pad a list of rows, or a dict of columns, to the longest row or with "max_length" to that length.

        `return_tensors` is "pd" for Paddle's tensors, "np" for arrays, or None for lists. Labels are not padded.
        """
        columns, is_single = batches.as_columns(encoded_inputs)
        lengths = [len(row) for row in columns["input_ids"]]
        if return_attention_mask is not False:
            columns.setdefault("attention_mask", [[1] * length for length in lengths])
        if strategy := batches.padding_strategy(padding):
            length = max(lengths, default=0) if strategy == "longest" else self._limit(max_length, "padding")
            length += -length % (batches.checked_count("pad_to_multiple_of", pad_to_multiple_of) or 1)
            fills = {"input_ids": self.pad_token_id, "attention_mask": 0, "token_type_ids": 0, "special_tokens_mask": 1}
            batches.pad_columns(columns, fills, length, checked_side("padding_side", padding_side or self.padding_side))
        return batches.as_batch(columns, is_single, return_tensors)

    def encode(self, text: str, add_special_tokens: bool = True, **keywords: Any) -> Any:
        """Return the ids of a text. The keywords are those of calling the tokenizer."""
        if keywords:
            return self(text, add_special_tokens, **keywords)["input_ids"]
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_batch(self, texts: Sequence[Any], add_special_tokens: bool = True) -> list[list[int]]:
        """Encode on all cores."""
        return [row.ids for row in self.backend.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens)]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Return the text of one row of ids. -100, which pads labels and predictions, is left out."""
        return self.backend.decode(batches.as_ids(ids), skip_special_tokens=skip_special_tokens)

    def batch_decode(
        self, sequences: Iterable[Any], skip_special_tokens: bool = False, *, clean_up_tokenization_spaces: bool = False
    ) -> list[str]:
        """Return the text of each row, which may be a list, an array or a tensor."""
        if clean_up_tokenization_spaces:
            raise UserError("clean_up_tokenization_spaces is true, but decoding always keeps the spaces. Remove it.")
        rows = [batches.as_ids(row) for row in batches.as_lists(sequences)]
        return self.backend.decode_batch(rows, skip_special_tokens=skip_special_tokens)

    def get_vocab(self) -> dict[str, int]:
        return self.backend.get_vocab()

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """Return the id of a token, or of each. An unknown one gets the id of `unk_token`, or None."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        known = self._id_of(tokens)
        return self._id_of(self._settings.get("unk_token")) if known is None else known

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        """Return the token of an id, or of each."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        return self.backend.id_to_token(ids) if isinstance(ids, int) else list(map(self.convert_ids_to_tokens, ids))

    def add_tokens(self, new_tokens: Token | Iterable[Token], special_tokens: bool = False) -> int:
        """Add tokens that are never split, and return the number of new ids. `decode` can skip the special ones."""
        tokens = [new_tokens] if isinstance(new_tokens, Token) else list(new_tokens)
        if wrong := [token for token in tokens if not isinstance(token, Token) or not str(token)]:
            raise UserError(f"{wrong[0]!r} cannot be a token. Give each token as a text that is not empty.")
        before, added = len(self), self.backend.get_added_tokens_decoder().values()
        # Adding a token again would reset its flags.
        kept = {token.content for token in added if token.special or not special_tokens}
        tokens = [token for token in tokens if not (isinstance(token, str) and token in kept)]
        (self.backend.add_special_tokens if special_tokens else self.backend.add_tokens)(tokens)
        self._compiled = {}
        return len(self) - before

    def add_special_tokens(self, special_tokens_dict: Mapping[str, Any]) -> int:
        """Set tokens such as `pad_token`, or extend `additional_special_tokens`. Return the number of new ids."""
        settings, tokens = with_special_tokens(self._settings, special_tokens_dict)
        count = self.add_tokens(tokens, special_tokens=True)
        self._settings = settings
        vars(self).update({name: settings[name] for name in _TOKEN_ATTRIBUTES if name in special_tokens_dict})
        return count

    def apply_chat_template(
        self, messages: Sequence[Any], add_generation_prompt: bool = False, tokenize: bool = True, **variables: Any
    ) -> Any:
        """Return the ids of a conversation, or its text. The template alone decides which special tokens it gets.

        A list of conversations gives a batch. The keywords of padding and truncation apply, and `return_dict` adds the
        attention mask. Every keyword is also a variable of the template.
        """
        keywords = {name: variables[name] for name in _BATCH_KEYWORDS if name in variables}
        keywords.setdefault("truncation", False)
        template, messages = self.chat_for(bool(variables.get("tools"))), list(messages)
        is_batch = any(isinstance(first, list | tuple) for first in messages[:1])
        chats: Any = messages if is_batch else [messages]
        texts = [template.render(chat, variables, add_generation_prompt) for chat in chats]
        text = texts if is_batch else texts[0]
        if not tokenize:
            return text
        batch = self(text, add_special_tokens=False, **keywords)
        return batch if variables.get("return_dict") else batch["input_ids"]

    @property
    def bos_token_id(self) -> int | None:
        return self._id_of(self.bos_token)

    @property
    def eos_token_id(self) -> int | None:
        return self._id_of(self.eos_token)

    @property
    def pad_token_id(self) -> int | None:
        """Return the id of the pad token, or else of EOS: padding is masked by position, so any id serves."""
        return self._id_of(self.pad_token or self.eos_token)

    @pad_token_id.setter
    def pad_token_id(self, number: int | None) -> None:
        self.pad_token = None if number is None else self.backend.id_to_token(number)

    @cached_property
    def leading_ids(self) -> list[int]:
        """Return the special tokens that `encode` puts before a text: BOS, or none."""
        encoding = self.backend.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    @property
    def chat_template(self) -> str | None:
        """Return the source of the default template. Setting it replaces all named templates too."""
        return self.chat_templates.get(DEFAULT)

    @chat_template.setter
    def chat_template(self, source: str | None) -> None:
        self.chat_templates = by_name(source)
        self._compiled = {}

    @property
    def chat(self) -> ChatTemplate:
        if not self.chat_template:
            others = f", only ones named {', '.join(self.chat_templates)}" if self.chat_templates else ""
            raise UserError(
                f"messages need a chat template, and the tokenizer has none{others}. Take a model that is tuned for "
                "chat, or set chat_template to a template's file or to such a model's folder."
            )
        return self._compile(self.chat_template)

    def chat_for(self, has_tools: bool) -> ChatTemplate:
        """Return the `tool_use` template if there are tools and the tokenizer has one, or else the default."""
        source = self.chat_templates.get("tool_use") if has_tools else None
        return self._compile(source) if source else self.chat

    def _compile(self, source: str) -> ChatTemplate:
        if source not in self._compiled:
            names = {key: value for key, value in self._current_settings().items() if key.endswith("_token") and value}
            added = [token.content for token in self.backend.get_added_tokens_decoder().values()]
            self._compiled[source] = ChatTemplate(source, names, [token for token in added if token.strip()])
        return self._compiled[source]

    def fingerprint(self) -> str:
        """Return a digest that changes whenever the ids of some text could change."""
        everything = [tokenizers.__version__, self.backend.to_str(), self._current_settings()]
        everything += [] if self.trains_reasoning else ["without reasoning"]
        return hashlib.sha256(json.dumps(everything, sort_keys=True).encode()).hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_compiled": {}}  # A compiled template cannot be sent to a worker.

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"truncation_side": "right", "model_max_length": _NO_LIMIT} | state)
        # The library does not pickle this switch.
        self.backend.encode_special_tokens = bool(self._settings.get("split_special_tokens"))

    def _current_settings(self) -> Mapping[str, Any]:
        attributes = {name: getattr(self, name) for name in (*_TOKEN_ATTRIBUTES, "padding_side")}
        # A stored null stays: it says that there is no such token, whereas a missing one is taken from the model.
        changes = {name: value for name, value in attributes.items() if value is not None or name in self._settings}
        # These are saved only if they were changed, so the fingerprints in stored runs stay valid.
        for name, default in ("truncation_side", "right"), ("model_max_length", _NO_LIMIT):
            if getattr(self, name) != (self._settings.get(name) or default):
                changes[name] = getattr(self, name)
        if self.chat_templates:
            changes["chat_template"] = as_setting(self.chat_templates)
        return for_saving(self._settings | changes, self.backend)

    def _limit(self, max_length: int | None, purpose: str) -> int:
        limit = batches.checked_count("max_length", max_length) or self.model_max_length
        if limit >= _NO_LIMIT:
            raise UserError(f"{purpose} needs a length, and the tokenizer has no model_max_length. Give max_length.")
        return int(limit)

    @contextmanager
    def _truncating(self, strategy: str | None, max_length: int | None, pair: Any, adds: bool) -> Iterator[None]:
        if strategy is None:
            yield
            return
        limit, side = self._limit(max_length, "truncation"), checked_side("truncation_side", self.truncation_side)
        if adds and limit <= (added := self.backend.num_special_tokens_to_add(pair is not None)):
            raise UserError(f"max_length is {limit}, which leaves no room beside the {added} special tokens. Raise it.")
        self.backend.enable_truncation(limit, strategy=strategy, direction=side)
        try:
            yield
        finally:
            self.backend.no_truncation()

    def _id_of(self, token: str | None) -> int | None:
        return None if token is None else self.backend.token_to_id(token)


def _texts(text: str | Sequence[str], pair: str | Sequence[str] | None) -> list[Any]:
    """Return the texts, or the pairs of texts, as a batch."""
    firsts = [text] if isinstance(text, str) else list(text)
    if pair is None:
        return firsts
    seconds = [pair] if isinstance(pair, str) else list(pair)
    if len(firsts) != len(seconds):
        raise UserError(f"text has {len(firsts)} texts, but text_pair has {len(seconds)}. Give one for each.")
    return list(zip(firsts, seconds, strict=True))
