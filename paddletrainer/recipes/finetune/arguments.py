"""The settings of fine-tuning."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from paddletrainer.arguments import Settings, inert, refused, setting
from paddletrainer.data.tuning.supervised import TRUNCATION_STRATEGIES
from paddletrainer.recipes.arguments import RowArguments, TuningArguments, data_sets

_PADDING_IS_FREE = "No work is done on padding."
_FOR_SFT_TRAINER = "For PaddleNLP's SFTTrainer, and unused by its script."


@dataclass
class FinetuneDataArguments(RowArguments):
    """Data."""

    dataset_name_or_path: str | None = data_sets(None, "A folder with train.json and dev.json, a file, or a hub name.")
    train_dataset_path: str | None = data_sets(None, "The training file or folder, in place of the data set's.")
    dev_dataset_path: str | None = data_sets(None, "The evaluation file or folder, in place of the data set's.")
    test_dataset_path: str | None = data_sets(None, "The file or folder for do_predict, in place of the data set's.")
    max_length: int = setting(2048, "The most tokens of a prompt with its answer, and of a packed row.", at_least=2)
    src_length: int = setting(1024, "The most tokens of a prompt. A longer one loses its start.", at_least=1)
    autoregressive: bool = setting(False, "Take src as plain text and train on all of it.")
    flash_mask: bool = setting(False, "Turns on zero_padding.")
    pad_to_multiple_of: int | None = inert(None, _PADDING_IS_FREE)
    pad_to_max_length: bool = inert(False, _PADDING_IS_FREE)
    task_name: str | None = inert(None, "Unused in PaddleNLP too.")
    _: KW_ONLY
    split_multi_turn: bool = setting(False, "Make a sample of each reply of a conversation, with all that precedes it.")
    truncation_strategy: str = setting(
        "oral",
        "For a sample above max_length. oral drops its oldest turns, and then cuts the prompt to src_length and the "
        "answer. delete drops it, and right and left cut its tokens off on that side.",
        choices=TRUNCATION_STRATEGIES,
    )

    def fill_in(self) -> None:
        super().fill_in()
        self.zero_padding = self.zero_padding or self.flash_mask


@dataclass
class FinetuneArguments(TuningArguments):
    """Recipe."""

    learning_rate: float = 2e-5
    decay_steps: int = setting(0, "If positive, the update at which the schedule reaches its end.", at_least=0)
    dataset_text_field: str = inert("text", _FOR_SFT_TRAINER)
    max_seq_length: int = inert(2048, "The limit is max_length.")
    dataset_batch_size: int = inert(1000, _FOR_SFT_TRAINER)
    dataset_kwargs: dict[str, Any] | None = inert(None, _FOR_SFT_TRAINER)
    eval_packing: bool | None = inert(None, "zero_padding packs the evaluation data too.")
    model_init_kwargs: dict[str, Any] | None = refused(None, "Keywords for loading.", cure="Edit config.json instead.")


def _other_adapter(help: str) -> Any:
    return refused(False, help, cure="Remove it. This recipe trains all weights, or LoRA adapters with lora.")


def _part_of(switch: str, default: Any) -> Any:
    return inert(default, f"For {switch}, which is not supported.")


@dataclass
class UnbuiltArguments(Settings):
    """Options of PaddleNLP's script that are not built."""

    lora_use_mixer: bool = _other_adapter("MosLoRA adapters.")
    use_mora: bool = _other_adapter("MoRA adapters.")
    vera: bool = _other_adapter("VeRA adapters.")
    vera_rank: int = _part_of("vera", 8)
    lokr: bool = _other_adapter("LoKr adapters.")
    lokr_path: str | None = _part_of("lokr", None)
    lokr_dim: int = _part_of("lokr", 8)
    prefix_tuning: bool = _other_adapter("Trains prefixes of keys and values.")
    prefix_path: str | None = _part_of("prefix_tuning", None)
    num_prefix_tokens: int = _part_of("prefix_tuning", 128)
    reft: bool = _other_adapter("Trains edits of hidden states.")
    layers: str = _part_of("reft", "all")
    position: str = _part_of("reft", "f7+l7")
    intervention_type: str = _part_of("reft", "LoreftIntervention")
    rank: int = _part_of("reft", 8)
    act_fn: str = _part_of("reft", "linear")
    add_bias: bool = _part_of("reft", False)
    dropout: float = _part_of("reft", 0.0)
    neftune: bool = refused(False, "Adds noise to the embeddings.")
    neftune_noise_alpha: float | None = _part_of("neftune", None)  # In TRL any value turns it on, so each is reported.
    use_ssa: bool = refused(False, "LongLoRA's shifted sparse attention.")
    ssa_group_size_ratio: float = _part_of("use_ssa", 0.25)
    use_pose_convert: bool = refused(False, "Leaves gaps in the position ids (PoSE).")
    use_long_sequence_strategies: bool = refused(
        False, "Replaces the position encoding.", cure="Remove it, and set rope_scaling in the model's config.json."
    )
    rope_scaling_factor: float = _part_of("use_long_sequence_strategies", 1.0)
    strategy_type: str | None = _part_of("use_long_sequence_strategies", None)
    strategy_name: str | None = _part_of("use_long_sequence_strategies", None)
    from_aistudio: bool = refused(False, "Downloads from AI Studio.", cure="Download the model, and give its folder.")
    save_to_aistudio: bool = refused(False, "Uploads to AI Studio.", cure="Remove it, and upload output_dir.")
    aistudio_repo_id: str | None = _part_of("save_to_aistudio", None)
    aistudio_repo_private: bool = _part_of("save_to_aistudio", True)
    aistudio_repo_license: str = _part_of("save_to_aistudio", "Apache License 2.0")
    aistudio_token: str | None = _part_of("save_to_aistudio", None)
