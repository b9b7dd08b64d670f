"""Reads what `paddletrainer export` needs from a config of PaddleFormers, for export or for training."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, make_dataclass
from typing import Any

from paddletrainer.arguments import PdArgumentParser, Settings, refused, setting
from paddletrainer.arguments.fields import describe
from paddletrainer.monitoring.messages import notice
from paddletrainer.recipes.arguments import REVISION_HELP
from paddletrainer.recipes.train.keys import all_argument_classes
from paddletrainer.recipes.train.unused import MERGES_INTO_ORIGINAL

_MOST_LISTED = 10


@dataclass
class ExportArguments(Settings):
    """Export."""

    output_dir: str = setting(MISSING, "The folder of the run whose model is exported.")
    model_name_or_path: str | None = setting(None, "The base of an adapter.")
    base: str | None = setting(None, "Replaces model_name_or_path.")
    dtype: str | None = setting(None, "The type of the exported weights.")
    revision: str | None = setting(None, REVISION_HELP)
    fine_tuning: str | None = setting(None, "The run's files say whether it is an adapter.", choices=("full", "lora"))
    merge_with_qdq_base_model: bool = refused(False, "Merges into quantized weights.", cure=MERGES_INTO_ORIGINAL)


def read_export_config(argv: Sequence[str]) -> ExportArguments:
    """Parse `config [--flag value ...]`. The keys of `train` are allowed, and any other key is an error."""
    names = {name for group in all_argument_classes() for name in describe(group)} - describe(ExportArguments).keys()
    for_training = make_dataclass("ForTraining", [(name, Any, None) for name in sorted(names)])
    export, rest = PdArgumentParser((ExportArguments, for_training), prog="paddletrainer export").parse_command(argv)
    unused = [name for name, value in vars(rest).items() if value is not None]
    if len(unused) > _MOST_LISTED:
        notice(f"Only output_dir, the base and dtype affect an export, and not the {len(unused)} settings of training.")
    elif unused:
        notice(f"These settings have no effect on an export: {', '.join(unused)}.")
    return export
