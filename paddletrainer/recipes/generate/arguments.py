"""The settings of `paddletrainer generate`."""

from dataclasses import MISSING, dataclass
from typing import Any

from paddletrainer.arguments import Settings, setting
from paddletrainer.models.generation.decoding import prompt_seeds
from paddletrainer.recipes.arguments import BLOCK_SIZE_HELP, CHAT_TEMPLATE_HELP, QUANTIZATION_HELP, REVISION_HELP


@dataclass
class GenerateArguments(Settings):
    """Model and prompts."""

    model_name_or_path: str = setting(MISSING, "A model, an adapter or a checkpoint. It may be the first word instead.")
    lora_path: str | None = setting(None, "An adapter to put on that model.")
    tokenizer_name_or_path: str | None = setting(None, "Unset, it is the adapter's tokenizer, or else the model's.")
    chat_template: str | None = setting(None, CHAT_TEMPLATE_HELP)
    system: str | None = setting(None, "A system message for the prompts that have none.")
    input_file: str | None = setting(None, "A data file of prompts, or a .txt file with one on each line.")
    data_encoding: str = setting("utf-8", "The codec of that file.")
    json: bool = setting(False, "Print JSON Lines, as for input_file, and not bare text.")
    batch_size: int = setting(8, "The prompts that are continued together.", at_least=1)
    dtype: str = setting("float32", "The dtype of the weights.", choices=("float32", "bfloat16", "float16"))
    device: str | None = setting(None, "cpu, gpu, xpu or a plugin such as npu. Unset: the accelerator, else cpu.")
    revision: str | None = setting(None, REVISION_HELP)
    weight_quantize_algo: str | None = setting(None, QUANTIZATION_HELP)
    qlora_weight_blocksize: int = setting(64, BLOCK_SIZE_HELP)


@dataclass
class DecodingArguments(Settings):
    """Decoding."""

    max_new_tokens: int = setting(128, "The most tokens of an answer.", at_least=1, at_most=1 << 20)
    do_sample: bool | None = setting(None, "Sample tokens. Unset, it is on if temperature, top_k or top_p is given.")
    temperature: float | None = setting(None, "Divides the logits. 0 is greedy.", at_least=0)
    top_k: int | None = setting(None, "Sample from this many of the likeliest tokens. 0 is all.", at_least=0)
    top_p: float | None = setting(None, "Sample from the fewest tokens with this probability.", above=0, at_most=1)
    repetition_penalty: float = setting(1.0, "Above 1, makes tokens that have occurred less likely.", above=0)
    seed: int = setting(42, "The seed for sampling.", at_least=0)

    def fill_in(self) -> None:
        super().fill_in()
        if self.do_sample is None:
            self.do_sample = any(value is not None for value in (self.temperature, self.top_k, self.top_p))

    def keywords(self, prompt_numbers: range) -> dict[str, Any]:
        """Return the keywords of the model's `generate` for the prompts with these numbers."""
        return {
            "max_new_tokens": self.max_new_tokens,
            "do_sample": self.do_sample and self.temperature != 0,
            "temperature": self.temperature or 1.0,
            "top_k": self.top_k or 0,
            "top_p": self.top_p or 1.0,
            "repetition_penalty": self.repetition_penalty,
            "seed": prompt_seeds(self.seed, prompt_numbers),
        }
