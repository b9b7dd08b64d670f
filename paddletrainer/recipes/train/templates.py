"""What the name of one of PaddleFormers' chat templates means here."""

import re
from dataclasses import dataclass, field
from importlib import resources

from paddletrainer.data.chat.reasoning import SWITCHES
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.monitoring.messages import notice, warn_once
from paddletrainer.recipes.starting_model import StartingModel

_NAMES = """
    default empty deepseek3 deepseek_v32 ernie ernie_nothink ernie_vl ernie_vl_nothink gemma glm4_moe glm4v glm4v_moe
    glm_moe_dsa glm_ocr gpt kimi_k2 llama3 paddleocr_vl phi4 qwen qwen2_vl qwen3 qwen3_nothink qwen3_5 qwen3_5_nothink
    qwen3_omni qwen3_omni_nothink qwen3_vl qwen3_vl_nothink
"""
TEMPLATE_NAMES = tuple(_NAMES.split())

# For a tokenizer without a template: the tokens that a style needs, and the variables of base_model.jinja for it.
_STYLES = {
    "ChatML": (
        ("<|im_start|>", "<|im_end|>"),
        r'"", "<|im_start|>%s\n", "<|im_end|>\n", "<|im_end|>\n"',
    ),
    "Llama 3's markers": (
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        r'bos_token, "<|start_header_id|>%s<|end_header_id|>\n\n", "<|eot_id|>", "<|eot_id|>"',
    ),
    "the roles' names as plain text": ((), r'bos_token, "%s:\n", "\n", eos_token'),
}


@dataclass
class TemplatedModel(StartingModel):
    """A starting model whose tokenizer formats conversations as the name of a `template` asks."""

    template: str
    _is_announced: bool = field(default=False, init=False)

    def read_tokenizer(self, chat_template: str | None = None) -> Tokenizer | None:
        if (tokenizer := super().read_tokenizer(chat_template)) is None:
            return None
        tokenizer.trains_reasoning = not self.template.endswith("_nothink")
        reasoning = "" if tokenizer.trains_reasoning else " As the name asks, no reasoning is trained."
        if not (chat_template or tokenizer.chat_templates):
            style, tokenizer.chat_template = _template_for(tokenizer)
            warn_once(
                f"template is {self.template}, but the tokenizer has no chat template to use in its place. A simple "
                f"one with {style} is used, and saved with the model. To train on a chat model's format, set "
                f"chat_template to that model's folder.{reasoning}"
            )
        elif not self._is_announced:
            used = f"chat_template ({chat_template})" if chat_template else "The tokenizer's own chat template"
            notice(f"{used} is used in place of PaddleFormers' template {self.template}.{reasoning}")
            self._is_announced = True
        if not tokenizer.trains_reasoning:
            tokenizer.chat_templates = {name: _reasoning_off(text) for name, text in tokenizer.chat_templates.items()}
        return tokenizer


def _reasoning_off(source: str) -> str:
    """Turn reasoning off by default. The template is saved, so inference then gives the prompts that were trained."""
    for switch in SWITCHES:
        line = f"{{% set {switch} = {switch} | default(false) %}}\n"
        if re.search(rf"(?<![\w.'\"]){switch}\b", source) and line not in source:
            source = line + source
    return source


def _template_for(tokenizer: Tokenizer) -> tuple[str, str]:
    """Return the first style for which the tokenizer has the tokens, and the source of its template."""
    added = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    style, markers = next((style, markers) for style, (needed, markers) in _STYLES.items() if added.issuperset(needed))
    body = resources.files(__package__).joinpath("base_model.jinja").read_text(encoding="utf-8")
    return style, f"{{%- set start, header, end, reply_end = {markers} -%}}\n{body}"
