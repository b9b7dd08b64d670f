"""`paddletrainer generate`: continue prompts with a model, or with a base and an adapter."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from paddletrainer import runtime
from paddletrainer.arguments import PdArgumentParser
from paddletrainer.data.records import Record
from paddletrainer.data.tokenizer import Tokenizer, has_tokenizer
from paddletrainer.errors import UserError
from paddletrainer.models import AutoConfig, AutoModelForCausalLM, DecoderConfig, hub
from paddletrainer.recipes import base
from paddletrainer.recipes.arguments import ModelArguments
from paddletrainer.recipes.generate.arguments import DecodingArguments, GenerateArguments
from paddletrainer.recipes.generate.prompts import Prompt, Prompter, file_rows, typed_rows

if TYPE_CHECKING:
    from paddletrainer.models.causal_lm import CausalLM

__all__ = ["main"]


def main(argv: list[str]) -> None:
    """Print an answer to each prompt, in their order. All prompts are checked before the weights load."""
    args, decoding, typed = _parse(argv)
    config = AutoConfig.from_pretrained(args.model_name_or_path)
    if args.lora_path:
        base.read_adapter(config, args.model_name_or_path, args.lora_path)
    prompter = Prompter(config, _tokenizer(args), args.system)
    prompts = [prompter.read(row) for row in _rows(args, typed)]
    if not prompts:
        raise UserError(f"{args.input_file} holds no prompts.")
    stop_ids = prompter.stop_ids()
    model = _load(args, config)
    for first, keywords in zip(range(0, len(prompts), args.batch_size), decoding.for_batches(), strict=False):
        batch = prompts[first : first + args.batch_size]
        answers = model.generate([prompt.ids for prompt in batch], eos_token_id=stop_ids, **keywords).ids.tolist()
        for prompt, ids in zip(batch, answers, strict=True):
            print(_shown(prompt, ids, stop_ids, prompter.tokenizer, bool(args.json or args.input_file)), flush=True)


def _parse(argv: list[str]) -> tuple[GenerateArguments, DecodingArguments, list[str]]:
    parser = PdArgumentParser((GenerateArguments, DecodingArguments), prog="paddletrainer generate")
    parser.add_argument("--prompt", nargs="+", action="extend", default=[], metavar="TEXT", help="one or more prompts")
    if argv and not argv[0].startswith("-") and not argv[0].endswith((".json", ".yaml", ".yml")):
        argv = ["--model_name_or_path", *argv]
    args, decoding, typed = parser.parse_command(argv)
    return args, decoding, typed.prompt


def _rows(args: GenerateArguments, typed: list[str]) -> Iterator[Record]:
    if bool(typed) == bool(args.input_file):
        raise UserError("Give the prompts with one of --prompt TEXT and --input_file FILE.")
    return file_rows(args.input_file, args.data_encoding) if args.input_file else typed_rows(typed)


def _tokenizer(args: GenerateArguments) -> Tokenizer | None:
    name = args.tokenizer_name_or_path
    # An adapter is saved with the tokenizer and the template of its training.
    if not name and args.lora_path and has_tokenizer(hub.resolve(args.lora_path, weights=False)):
        name = args.lora_path
    return base.read_tokenizer(ModelArguments(args.model_name_or_path, name), args.chat_template)


def _load(args: GenerateArguments, config: DecoderConfig) -> "CausalLM":
    if runtime.select_device(args.device) == "cpu" and args.dtype != "float32":
        raise UserError(f"dtype is {args.dtype}, which needs a GPU. On a CPU, use float32.")
    model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path, args.dtype, config)
    if args.lora_path:
        from paddletrainer.models import lora

        lora.load(model, args.lora_path)
    return model


def _shown(prompt: Prompt, ids: list[int], stop_ids: list[int], tokenizer: Tokenizer | None, as_json: bool) -> str:
    end = next((place for place, token in enumerate(ids) if token in stop_ids), len(ids))
    text = tokenizer.decode(ids[:end], skip_special_tokens=True) if tokenizer else None
    if not as_json and text is not None:
        return text
    row = prompt.fields | {"generated": text, "generated_ids": ids[: end + 1]}
    return json.dumps(row, ensure_ascii=False, default=str)
