"""The settings of preference training."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

from paddletrainer.arguments import Settings, inert, refused, setting
from paddletrainer.recipes.arguments import RowArguments, TuningArguments, data_sets

LOSS_TYPES = ("sigmoid", "hinge", "ipo", "dpop", "kto_pair", "sppo_hard", "nca_pair", "simpo", "or", "orpo")
_WITHOUT_REFERENCE = ("simpo", "or", "orpo")
_REFERENCE_IS_OPTIONAL = ("sigmoid", "hinge", "ipo")
_USUAL_TRAIN, _USUAL_DEV = "./data/train.jsonl", "./data/dev.jsonl"


@dataclass
class PreferenceDataArguments(RowArguments):
    """Data."""

    train_dataset_path: str = data_sets(_USUAL_TRAIN, "The file or folder of training pairs.")
    dev_dataset_path: str = data_sets(_USUAL_DEV, "The file or folder of evaluation pairs.")
    max_seq_len: int = setting(4096, "The most tokens of a prompt with both answers, and of a packed row.", at_least=3)
    max_prompt_len: int = setting(2048, "The tokens that a prompt keeps if its pair is too long.", at_least=1)
    zero_padding: bool = True
    flash_mask: bool = inert(False, "Packed rows never need a dense mask.")
    _: KW_ONLY
    dataset_name_or_path: str | None = data_sets(None, "A folder with train.json and dev.json, a file, or a hub name.")

    def fill_in(self) -> None:
        super().fill_in()
        if self.dataset_name_or_path and self.train_dataset_path == _USUAL_TRAIN:
            self.train_dataset_path = ""
        if (self.dataset_name_or_path or self.dev_share) and self.dev_dataset_path == _USUAL_DEV:
            self.dev_dataset_path = ""


@dataclass
class PreferenceLossArguments(Settings):
    """Preference loss."""

    loss_type: str = setting("sigmoid", "The loss on each pair.", choices=LOSS_TYPES)
    beta: float = setting(0.1, "The scale of the log-ratios in the loss, and so of the rewards.", above=0)
    label_smoothing: float = setting(
        0.0, "For sigmoid and simpo, the weight of the reversed preference.", at_least=0, below=1
    )
    simpo_gamma: float = setting(0.5, "The margin that simpo aims for.")
    dpop_lambda: float = setting(50.0, "The weight of dpop's penalty on a falling chosen answer.", at_least=0)
    pref_loss_ratio: float = setting(1.0, "The weight of the preference loss.", at_least=0)
    sft_loss_ratio: float = setting(0.0, "The weight of the token loss on the chosen answers.", at_least=0)
    reference_free: bool = setting(False, "Use no reference model. Always so for simpo, or and orpo.")
    ref_model_update_steps: int = refused(
        -1,
        "Copies the policy into the reference at intervals.",
        when=lambda steps: steps > 0,
        cure="Remove it. To move the reference, start a new run from the trained model.",
    )

    def fill_in(self) -> None:
        super().fill_in()
        self.reference_free = self.reference_free or self.loss_type in _WITHOUT_REFERENCE
        if self.loss_type == "orpo":
            self.sft_loss_ratio = self.sft_loss_ratio or 1.0

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        if self.reference_free and self.loss_type not in (*_WITHOUT_REFERENCE, *_REFERENCE_IS_OPTIONAL):
            yield f"reference_free is true, but the loss_type {self.loss_type} needs a reference. Change one of them."


@dataclass
class DPOArguments(TuningArguments):
    """Recipe."""

    num_hidden_layers: int = inert(2, "Unused in PaddleNLP too.")
    use_intermediate_api: bool = inert(False, "Unused in PaddleNLP too.")

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        if self.do_predict:
            yield "do_predict is true, but DPO has no test data. Evaluate other pairs with dev_dataset_path."
