from dataclasses import dataclass

from paddletrainer.arguments.enums import IntervalStrategy
from paddletrainer.arguments.fields import inert, setting
from paddletrainer.arguments.options import option_words

_ONE_FORMAT = "Every checkpoint is sharded safetensors, and loads on any layout."


@dataclass
class CheckpointArguments:
    """Checkpoints."""

    save_strategy: IntervalStrategy = setting("steps", "When to write a checkpoint.")
    save_steps: int = setting(500, "Updates between checkpoints. 0 or less writes none.")
    save_minutes: float | None = setting(None, "Also save when this long has passed since the last save.", above=0)
    save_total_limit: int | None = setting(
        None, "Checkpoints to keep. The best and the newest always stay. Unset or 0 keeps all."
    )
    resume_from_checkpoint: str | bool | None = setting(
        None, "The checkpoint that recipes and scripts pass to train(), or true for the newest."
    )
    ignore_data_skip: bool = setting(False, "On resume, start the current epoch again from its first row.")
    ignore_load_lr_and_optim: bool = setting(False, "On resume, take only the weights, and count steps from 0.")
    ignore_save_lr_and_optim: bool = setting(False, "Leave the optimizer, schedule and loss scaler out of checkpoints.")
    save_tokenizer: bool = setting(True, "Write the tokenizer's files beside the model.")
    save_rng_states: bool = setting(True, "Write the random states, which an exact resume needs.")
    save_on_each_node: bool = setting(
        False, "should_save is true on each machine's first process. The machines must still share output_dir."
    )
    unified_checkpoint_config: str | list[str] = setting(
        "", "Option words. async_save writes in the background.", read=option_words("unified_checkpoint_config")
    )
    use_async_save: bool = setting(False, "The same as the option word async_save.")
    unified_checkpoint: bool = inert(False, _ONE_FORMAT)
    save_sharded_model: bool = inert(False, _ONE_FORMAT)
    load_sharded_model: bool = inert(False, _ONE_FORMAT)
    force_reshard_pp: bool = inert(False, _ONE_FORMAT)
    save_sharding_stage1_model_include_freeze_params: bool = inert(False, "Frozen parameters are saved like others.")
    ordered_save_group_size: int = inert(0, "All ranks write at once.")
    output_signal_dir: str | None = inert(None, "Saves need no marker files.")
