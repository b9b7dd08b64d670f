"""The labels of a classifier, as the settings of a `config.json` give them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paddletrainer.models.settings import SettingsReader

REGRESSION, SINGLE_LABEL, MULTI_LABEL = "regression", "single_label_classification", "multi_label_classification"
#: The end of the name that transformers has for a classifier. It marks one in the setting `architectures`.
CLASSIFIER = "ForSequenceClassification"
#: The settings of the head. They stand at the top level, also in the config of a multimodal model.
HEAD_SETTINGS = ("architectures", "num_labels", "id2label", "label2id", "problem_type")
_MOST_LABELS = 1 << 20


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    #: This chooses the loss. None leaves that to the first labels that the model is given.
    problem_type: str | None = None

    @property
    def count(self) -> int:
        return len(self.names)

    def settings(self) -> dict[str, Any]:
        return {
            "id2label": {str(index): name for index, name in enumerate(self.names)},
            "label2id": {name: index for index, name in enumerate(self.names)},
            "problem_type": self.problem_type,
        }


def is_classifier(values: Mapping[str, Any]) -> bool:
    names = values.get("architectures")
    return isinstance(names, list) and any(str(name).endswith(CLASSIFIER) for name in names)


def classifier_name(architecture: str, is_text_part: bool) -> str:
    """Return the class of transformers for a family's classifier, given that for its language model."""
    return re.sub("(ForCausalLM|LMHeadModel)$", "", architecture) + "Text" * is_text_part + CLASSIFIER


def with_head_settings(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the overrides among `HEAD_SETTINGS`. The stored settings that describe other labels are dropped."""
    given = {key: overrides[key] for key in HEAD_SETTINGS if key in overrides}
    count, outdated = _stated_count(given), set()
    if given.get("id2label") or given.get("label2id"):
        outdated = {"num_labels", "id2label", "label2id"}
    if count is not None and count != (_stated_count(stored) or 2):
        outdated = {"num_labels", "id2label", "label2id", "problem_type"}
    return {key: value for key, value in stored.items() if key not in outdated} | given


def read_labels(settings: SettingsReader) -> Labels:
    """A config that says nothing has two labels, as in transformers."""
    count, names = settings.count("num_labels", None), _read_names(settings)
    if names and count not in (None, len(names)):
        raise settings.error("num_labels", f"But {len(names)} labels are named. Make them agree, or leave one out.")
    if (count or 0) > _MOST_LABELS:
        raise settings.error("num_labels", f"It must be at most {_MOST_LABELS}.")
    names = names or tuple(f"LABEL_{index}" for index in range(count or 2))
    problem_type = settings.choice("problem_type", None, SINGLE_LABEL, MULTI_LABEL, REGRESSION)
    if problem_type == SINGLE_LABEL and len(names) == 1:
        raise settings.error("problem_type", "That needs at least two labels. Set num_labels to the number of classes.")
    return Labels(names, problem_type)


def _stated_count(values: Mapping[str, Any]) -> Any:
    table = values.get("id2label") or values.get("label2id")
    return len(table) if isinstance(table, Mapping) else values.get("num_labels")


def _read_names(settings: SettingsReader) -> tuple[str, ...]:
    """Published configs often have an outdated label2id, so it counts only where there is no id2label."""
    key, table = "id2label", settings.section("id2label").values
    by_index = {str(index): name for index, name in table.items()}
    if not table:
        key, table = "label2id", settings.section("label2id").values
        by_index = {str(index): name for name, index in table.items()}
    if by_index.keys() != set(map(str, range(len(table)))):
        raise settings.error(key, f"It must have each id from 0 to {len(table) - 1} once.")
    return tuple(str(by_index[str(index)]) for index in range(len(table)))
