"""The keys of PaddleFormers that `train` acts on itself, and that no recipe has."""

from dataclasses import dataclass

from paddletrainer.arguments import Settings, setting
from paddletrainer.recipes.train.templates import TEMPLATE_NAMES

STAGES = ("SFT", "DPO", "PT")
#: The settings of ours that each `compute_type` stands for.
COMPUTE_TYPES: dict[str, dict[str, object]] = {
    "bf16": {"bf16": True, "fp16": False},
    "fp16": {"bf16": False, "fp16": True},
    "float32": {"bf16": False, "fp16": False},
    "nf4": {"bf16": True, "fp16": False, "weight_quantize_algo": "nf4"},
    "wint8": {"bf16": True, "fp16": False, "weight_quantize_algo": "weight_only_int8"},
}


@dataclass(kw_only=True)
class StageArguments(Settings):
    """Stage."""

    stage: str = setting("SFT", "The recipe to run: finetune (SFT), dpo (DPO) or pretrain (PT).", choices=STAGES)
    fine_tuning: str | None = setting(
        None,
        "Train all weights, or adapters. Unset, it is lora, unless lora is false.",
        choices=("full", "lora", "LoRA"),
    )
    compute_type: str | None = setting(
        None, "The precision. Unset, it is bf16, unless bf16 or fp16 is given.", choices=tuple(COMPUTE_TYPES)
    )
    template: str | None = setting(
        None,
        "One of PaddleFormers' chat templates. The tokenizer's own is used in its place. A name that ends in _nothink "
        "trains no reasoning, and empty uses no template.",
        choices=TEMPLATE_NAMES,
    )
    template_backend: str = setting(
        "custom", "With jinja, template is not read, as in PaddleFormers.", choices=("custom", "jinja")
    )
    use_template: bool = setting(True, "If false, prompts and answers are joined without a chat template.")
    global_batch_size: int = setting(-1, "If positive, the rows of an update. It sets gradient_accumulation_steps.")
    data_parallel_size: int = setting(-1, "Data parallel takes the ranks that remain. Another value gets a warning.")
    eval_iters: int = setting(-1, "If positive, an evaluation stops after this many batches.", at_least=-1)
    token_balance_loss: bool | None = setting(None, "Sets loss_weighting: to tokens if true, and to batches if false.")
    from_scratch: bool = setting(False, "The same as continue_training set to false.")
    moe_router_bias_update_rate: float | None = setting(None, "The same as router_bias_update_rate.", at_least=0)
