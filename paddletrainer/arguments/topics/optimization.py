from dataclasses import dataclass

from paddletrainer.arguments.enums import OptimizerNames, SchedulerType
from paddletrainer.arguments.fields import inert, memory_saver, setting
from paddletrainer.arguments.options import read_refined_recompute


@dataclass
class OptimizerArguments:
    """Optimizer and schedule."""

    optim: OptimizerNames = setting(
        "adamw",
        "AdamW, under either name. PaddleNLP's other optimizers are refused, as Paddle lacks them.",
        choices=("adamw", "adamw_custom"),
    )
    learning_rate: float = setting(5e-5, "The rate at the schedule's peak.", at_least=0)
    weight_decay: float = setting(0.0, "AdamW's decay. Biases and normalisation layers are exempt.", at_least=0)
    adam_beta1: float = setting(0.9, "AdamW's decay of the mean gradient.", at_least=0, below=1)
    adam_beta2: float = setting(0.999, "AdamW's decay of the mean squared gradient.", at_least=0, below=1)
    adam_epsilon: float = setting(1e-8, "Added to the denominator of AdamW's update.", at_least=0)
    max_grad_norm: float = setting(1.0, "Clip the norm of all gradients to this. 0 or less turns clipping off.")
    lr_scheduler_type: SchedulerType = setting("linear", "How the rate moves after warm-up.")
    warmup_steps: int = setting(0, "Updates over which the rate rises from 0.", at_least=0)
    warmup_ratio: float = setting(
        0.0, "Warm-up as a share of all updates, rounded down. It applies if warmup_steps is 0.", at_least=0, at_most=1
    )
    min_lr: float = setting(0.0, "The floor of every decaying schedule.", at_least=0)
    num_cycles: float = setting(0.5, "Periods of the cosine schedule. 0.5 falls once, to the floor.", at_least=0)
    lr_end: float = setting(1e-7, "The last rate of the polynomial schedule.", at_least=0)
    power: float = setting(1.0, "The exponent of the polynomial schedule.", at_least=0)
    lr_decay_ratio: float = setting(
        0.1, "The share of all updates in the last phase of warmup_stable_decay.", at_least=0, at_most=1
    )


@dataclass
class PrecisionArguments:
    """Precision and memory."""

    bf16: bool = setting(False, "Mixed precision in bfloat16.")
    fp16: bool = setting(False, "Mixed precision in float16, with dynamic loss scaling.")
    fp16_opt_level: str = setting(
        "O1",
        "For fp16 and bf16. O1 keeps float32 weights, O2 has 16-bit weights with float32 masters, O0 casts nothing.",
        choices=("O0", "O1", "O2"),
    )
    amp_master_grad: bool = setting(False, "Under fp16 or bf16, accumulate and reduce gradients in float32.")
    amp_custom_black_list: list[str] | None = setting(None, "More operators to keep in float32.")
    amp_custom_white_list: list[str] | None = setting(None, "More operators to run in 16 bits.")
    scale_loss: float = setting(32768, "The loss scale that fp16 starts with.", above=0)
    bf16_full_eval: bool = inert(False, "Evaluation runs in the precision of training.")
    fp16_full_eval: bool = inert(False, "Evaluation runs in the precision of training.")
    release_grads: bool = setting(False, "Free the gradients' memory after each update. Results stay the same.")
    recompute: bool = setting(False, "Save memory by repeating each layer's forward pass in the backward pass.")
    refined_recompute: dict[str, int] = inert("", "Whole layers are recomputed.", read=read_refined_recompute)
    offload_optim: bool = memory_saver(False, "Would keep the optimizer's state in host memory.")
