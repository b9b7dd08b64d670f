"""`paddletrainer export`: a whole model folder from a checkpoint or an adapter, one tensor at a time."""

import argparse
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from paddletrainer.arguments.files import YAML_SUFFIXES
from paddletrainer.checkpoint import names, reader
from paddletrainer.data.tokenizer import Tokenizer, has_tokenizer
from paddletrainer.errors import UserError
from paddletrainer.io import pickles
from paddletrainer.io.atomic import atomic_folder, remove_stale_drafts
from paddletrainer.io.tensor_maps import LazyTensors
from paddletrainer.models.auto import read_base
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.lora import adapter_files
from paddletrainer.models.weights import folder, paddlenlp_layout, shapes, untrained
from paddletrainer.models.weights.origin import locate
from paddletrainer.monitoring.messages import notice, warn_once
from paddletrainer.recipes.final_model import latest_model

_CONFIG_SUFFIXES = (*YAML_SUFFIXES, ".json")


def main(argv: list[str]) -> None:
    """Write all of OUT or none of it. This needs no Paddle."""
    options = _options(argv)
    source, target = _source(options.source), Path(options.out).expanduser().resolve()
    reader.verify_model(source)
    is_adapter = adapter_files.is_adapter(source)
    if (options.base or options.revision) and not is_adapter:
        flag = "--base" if options.base else "--revision"
        raise UserError(f"{flag} is for an adapter, and {source} holds none. Remove it.")
    is_lone = reader.holds_lone_adapter(source) and not options.base
    if is_lone and options.dtype:
        raise UserError(f"--dtype is for a whole model, and {source} names no base to merge its adapter into.")
    remove_stale_drafts(target)
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{options.out} exists and is not an empty folder. Name a new one.")
        with atomic_folder(target) as staged:
            if is_lone:
                _copy_companions(source, staged)
            elif is_adapter:
                _merge(source, options.base, options.revision, staged, options.dtype)
            elif reader.is_checkpoint(source):
                _join(source, staged, options.dtype)
            else:
                config, weights = folder.read_model(source, folder.read_config(source))
                folder.write_model(staged, config, weights, options.dtype, folder.read_untrained(source, config))
                _write_tokenizer(source, staged)
    except OSError as error:
        raise UserError(f"Exporting to {options.out} failed: {error}. Nothing was written.") from None
    whole = "whole model, with the merged adapter" if is_adapter else "whole model"
    print(f"{options.out}: the {'adapter, without its base,' if is_lone else whole} of {source}")


def _options(argv: list[str]) -> argparse.Namespace:
    first = Path(argv[0] if argv else "").expanduser()
    return _parser().parse_args(
        _spelled_out(argv) if first.suffix.lower() in _CONFIG_SUFFIXES and not first.is_dir() else argv
    )


def _spelled_out(argv: list[str]) -> list[str]:
    """Turn `CONFIG [OUT] [--NAME VALUE ...]` into the usual form. The default of OUT is where PaddleFormers writes."""
    from paddletrainer.recipes.train.export import read_export_config
    from paddletrainer.recipes.train.overrides import as_flags

    config, *flags = as_flags(argv)
    out = flags.pop(0) if flags and not flags[0].startswith("-") else None
    asked = read_export_config([config, *flags])
    source = _source(asked.output_dir)
    given = {"dtype": asked.dtype}
    if adapter_files.is_adapter(source):
        given |= {"base": asked.base or asked.model_name_or_path, "revision": asked.revision}
    words = [f"--{name}={value}" for name, value in given.items() if value]
    return [*words, "--", str(source), out or str(Path(asked.output_dir) / "export")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paddletrainer export",
        description="Write a whole model folder. An adapter is merged into its base.",
        epilog="With a config of PaddleFormers as SOURCE, its output_dir is exported, and OUT is output_dir/export "
        "unless you give it. Flags replace the config's keys.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a checkpoint of any layout, an adapter, a model, or a run's output_dir")
    add("out", metavar="OUT", help="a folder that is new or empty")
    add("--base", "--model_name_or_path", metavar="NAME", help="the adapter's base, if not the one that it names")
    add("--revision", help="the base's branch, tag or commit on the hub, if not the one that the adapter names")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: as stored, or float32 after a merge")
    return parser


def _source(name: str) -> Path:
    path = Path(latest_model(name)).expanduser()
    if not path.is_dir():
        raise UserError(f"There is no folder {name}. Give a checkpoint, such as output_dir/checkpoint-500.")
    if reader.is_checkpoint(path) or adapter_files.is_adapter(path) or (path / "config.json").is_file():
        return path
    raise UserError(f"{name} holds no checkpoint, model or adapter. Give a folder such as output_dir/checkpoint-500.")


def _join(checkpoint: Path, out: Path, dtype: str | None) -> None:
    """Join the slices of all ranks, and copy the tokenizer and the user's own files."""
    weights = reader.read_weights(checkpoint)
    is_built_in = shapes.EMBEDDING in weights and (checkpoint / "config.json").is_file()
    if dtype and not is_built_in:
        raise UserError(f"--dtype is for the built-in models, and {checkpoint} holds another. Remove it.")
    _copy_companions(checkpoint, out)
    if is_built_in:
        config = folder.read_config(checkpoint)
        folder.write_model(out, config, _unfused(weights, config), dtype, folder.read_untrained(checkpoint, config))
    else:
        pickles.write_state_dict(out / names.PLAIN_WEIGHTS, weights, reader.tied_names(checkpoint))


def _unfused(weights: Mapping[str, np.ndarray], config: DecoderConfig) -> Mapping[str, np.ndarray]:
    """Split the weights that PaddleFormers' own classes fuse. It does so as PaddleNLP does, under another name."""
    keys = {name.replace(".up_gate_proj.", ".gate_up_fused_proj."): name for name in weights}
    if keys.keys() == weights.keys():
        return weights
    return paddlenlp_layout.unfused(LazyTensors(keys, lambda name: weights[keys[name]]), config)


def _copy_companions(checkpoint: Path, out: Path) -> None:
    for name in set(reader.companion_files(checkpoint)) - {untrained.CHECKPOINT_FILE}:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint / name, out / name)


def _merge(source: Path, base: str | None, revision: str | None, out: Path, dtype: str | None) -> None:
    if not (base := base or adapter_files.base_of(source)):
        base = str(source)
        warn_once(
            f"{source} holds a whole model and an adapter, and the adapter is merged into that model. If the model "
            "has been merged already, remove the adapter's files, or give the original base with --base."
        )
    try:
        origin = locate(base, revision, str(source))
        base_folder = origin.base_folder(weights=True)
    except UserError as error:
        raise UserError(f"The adapter's base is not available, so give it with --base. {error}") from None
    if origin.adapter != str(source):
        raise UserError(f"The base {base} is itself an adapter. Export it first, and give the result with --base.")
    config, weights = read_base(origin, origin.read_config())
    adapter = adapter_files.read_adapter(source, config)
    if adapter.quantization:
        notice(
            f"The adapter was trained on quantized weights ({adapter.quantization}), and is merged into the original "
            "ones. So the exported model differs from the trained one by the error of that quantization."
        )
    rest = folder.read_untrained(base_folder, config)
    folder.write_model(out, adapter.fit(config), adapter.merged(weights), dtype, rest)
    _write_tokenizer(source if has_tokenizer(source) else base_folder, out)


def _write_tokenizer(source: Path, out: Path) -> None:
    if not reader.has_intact_tokenizer(source):
        notice("The exported model has no tokenizer. Copy it from the model that the run started with.")
    elif has_tokenizer(source):
        Tokenizer.from_pretrained(source).save_pretrained(out)
    else:
        notice(f"{source} has no tokenizer.json, so the exported model has none.")
