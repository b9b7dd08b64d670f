"""`paddletrainer generate`: continue prompts with a model, or with a base and an adapter."""

import json
from typing import TYPE_CHECKING

from paddletrainer.arguments import PdArgumentParser
from paddletrainer.backend import devices, runtime
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.errors import UserError
from paddletrainer.models.auto import load_pretrained
from paddletrainer.models.generation.decoding import Decoding
from paddletrainer.models.specs.quantization import quantization_of
from paddletrainer.monitoring.messages import notice
from paddletrainer.recipes.arguments import LoRAArguments, ModelArguments
from paddletrainer.recipes.final_model import latest_model
from paddletrainer.recipes.generate.arguments import DecodingArguments, GenerateArguments
from paddletrainer.recipes.generate.prompts import Prompt, Prompter, file_rows, typed_rows
from paddletrainer.recipes.named_model import NamedModel
from paddletrainer.recipes.stop_tokens import stop_ids

if TYPE_CHECKING:
    from paddletrainer.models.generation.generate import Continuation


def main(argv: list[str]) -> None:
    """Print an answer to each prompt, in their order. All prompts are checked before the weights load."""
    args, decoding, typed = _parse(argv)
    quantization = quantization_of(args.weight_quantize_algo, args.qlora_weight_blocksize)
    source = ModelArguments(latest_model(args.model_name_or_path), args.tokenizer_name_or_path, revision=args.revision)
    named = NamedModel(source, LoRAArguments(bool(args.lora_path), args.lora_path and latest_model(args.lora_path)))
    origin, config = named.origin, named.read_config()
    named.read_adapter(config)
    prompter = Prompter(config, named.read_tokenizer(args.chat_template), args.system)
    rows = file_rows(args.input_file, args.data_encoding) if args.input_file else typed_rows(typed)
    prompts = [prompter.read(row) for row in rows]
    if not prompts:
        raise UserError(f"{args.input_file} holds no prompts.")
    stops, as_json = stop_ids(config, prompter.tokenizer), bool(args.json or args.input_file)
    if not devices.has_16_bit_arithmetic(runtime.select_device(args.device)) and args.dtype != "float32":
        raise UserError(f"dtype is {args.dtype}, which needs an accelerator. On a CPU, use float32.")
    model = load_pretrained(origin, config, args.dtype, quantization=quantization)
    # Paddle has now been loaded quietly. A plain import of it would make every library log its requests.
    from paddletrainer.models.generation.generate import continue_prompts

    cut = 0
    for first in range(0, len(prompts), args.batch_size):
        batch = prompts[first : first + args.batch_size]
        settings = Decoding(eos_token_id=stops, **decoding.keywords(range(first, first + len(batch))))
        answers = continue_prompts(model, settings, [prompt.ids for prompt in batch])
        for prompt, answer in zip(batch, answers, strict=True):
            print(_format(prompt, answer, prompter.tokenizer, as_json), flush=True)
            cut += answer.is_cut
    if cut:
        notice(f"{cut} of {len(prompts)} answers were cut short. max_new_tokens is {decoding.max_new_tokens}.")


def _parse(argv: list[str]) -> tuple[GenerateArguments, DecodingArguments, list[str]]:
    parser = PdArgumentParser((GenerateArguments, DecodingArguments), prog="paddletrainer generate")
    parser.add_argument("--prompt", nargs="+", action="extend", default=[], metavar="TEXT", help="one or more prompts")
    if argv and not argv[0].startswith("-") and not argv[0].endswith((".json", ".yaml", ".yml")):
        if argv[1:] and not argv[1].startswith("-"):
            raise UserError("Only the model stands without a flag. Give a prompt as --prompt TEXT.")
        argv = ["--model_name_or_path", *argv]
    args, decoding, typed = parser.parse_command(argv)
    if bool(typed.prompt) == bool(args.input_file):
        raise UserError("Give the prompts with one of --prompt TEXT and --input_file FILE.")
    return args, decoding, typed.prompt


def _format(prompt: Prompt, answer: "Continuation", tokenizer: Tokenizer | None, as_json: bool) -> str:
    text = tokenizer.decode(answer.text_ids, skip_special_tokens=True) if tokenizer else None
    if not as_json and text is not None:
        return text
    row = prompt.fields | {"generated": text, "generated_ids": answer.ids}
    return json.dumps(row, ensure_ascii=False, default=str)
