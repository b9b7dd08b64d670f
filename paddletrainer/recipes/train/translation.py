"""Turns the keys of a PaddleFormers config into a recipe's settings, with the defaults that the config counts on."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from paddletrainer.arguments import IntervalStrategy
from paddletrainer.arguments.fields import Field, Support
from paddletrainer.arguments.findings import note
from paddletrainer.arguments.names import own_name
from paddletrainer.arguments.options import is_installed
from paddletrainer.arguments.training import process_count
from paddletrainer.arguments.values import shown
from paddletrainer.errors import UserError
from paddletrainer.models import AutoConfig
from paddletrainer.monitoring.messages import notice
from paddletrainer.recipes.train.arguments import COMPUTE_TYPES

#: PaddleFormers' defaults, where some recipe has another.
DEFAULTS = {
    "learning_rate": 5e-5,
    "min_lr": 0.0,
    "continue_training": True,
    "max_seq_len": 4096,
    "packing": False,
    "greedy_intokens": True,
    "split": "950,50",
    "eval_iters": -1,
    "router_aux_loss_coef": 0.0,
    "disable_tqdm": True,
}


class Translation:
    """`values` starts as what the user gave, under the names of `fields`, and ends as the recipe's settings."""

    def __init__(self, fields: Iterable[Field], given: Mapping[str, Any]) -> None:
        self._fields = {field.name: field for field in fields}
        self.values = {name: value for name, value in given.items() if value is not None}

    def run(self) -> dict[str, Any]:
        self._choose_weights()
        self._choose_precision()
        self._choose_data()
        self._choose_evaluation()
        self._choose_layout()
        self._choose_tracker()
        for name, value in DEFAULTS.items():
            self._default(name, value)
        if "max_length" in self.values:  # PaddleFormers has no separate limit for the prompt.
            self._default("src_length", self._get("max_length"))
        return self.values

    @property
    def evaluates_only_at_end(self) -> bool:
        is_off = "evaluation_strategy" in self.values and self._get("evaluation_strategy") is IntervalStrategy.NO
        return is_off and not self._get("load_best_model_at_end")

    def _choose_weights(self) -> None:
        if kind := self._get("fine_tuning"):
            self._decide("fine_tuning", lora=kind != "full")
        elif "lora" not in self.values:
            self.values["lora"] = True
            notice(
                "fine_tuning is not set, so LoRA adapters are trained, as in PaddleFormers. full trains all weights."
            )
        if self._get("from_scratch"):
            self._decide("from_scratch", continue_training=False)
        if (rate := self.values.get("moe_router_bias_update_rate")) is not None:
            self._decide("moe_router_bias_update_rate", router_bias_update_rate=rate)
            del self.values["moe_router_bias_update_rate"]  # The Trainer's own field of this name refuses it.

    def _choose_precision(self) -> None:
        if kind := self._get("compute_type"):
            self._decide("compute_type", **COMPUTE_TYPES[kind])
        elif not self.values.keys() & {"bf16", "fp16"}:
            self.values["bf16"] = True
            notice("No precision is set, so it is bf16, as in PaddleFormers. compute_type=float32 turns that off.")
        if self._get("bf16") or self._get("fp16"):
            self._default("amp_master_grad", True)

    def _choose_data(self) -> None:
        if self._implements("input_dir"):
            self.values.pop("dataset_type", None)  # It has chosen the recipe.
        # PaddleFormers packs no pairs in this way. And a config that names the other packer means that one.
        if self._get("stage") != "DPO" and "greedy_zero_padding" not in self.values:
            self._default("binpacking", True)
        if (is_balanced := self._get("token_balance_loss")) is not None:
            self._decide("token_balance_loss", loss_weighting="tokens" if is_balanced else "batches")
        if (template := self._get("template")) and (
            self._get("stage") == "PT" or self._get("template_backend") == "jinja" or not self._get("use_template")
        ):
            note(inert=["template"])
            template = self.values["template"] = None
        if self._get("stage") != "PT" and (template == "empty" or not self._get("use_template")):
            self._decide("template" if template else "use_template", chat_template="none")
            self.values["template"] = None

    def _choose_evaluation(self) -> None:
        is_off = "do_eval" in self.values and not self._get("do_eval")
        if is_off and self._get("evaluation_strategy") is not IntervalStrategy.NO:
            notice("Nothing is evaluated, because do_eval is false. So evaluation_strategy has no effect.")
            self.values["evaluation_strategy"] = "no"
        if self._get("eval_iters") > 0 and not self._implements("input_dir"):
            self._decide("eval_iters", max_evaluate_steps=self._get("eval_iters"))

    def _choose_layout(self) -> None:
        if process_count() > 1:
            self._default("sharding", "stage1")
        if str(self.values.get("recompute_granularity")).lower() == "selective":
            self.values["recompute_granularity"] = "core_attn"
        if not self._get("recompute"):  # In PaddleFormers the granularity is the switch, and the method is not.
            self._default("recompute_granularity", None)
            self._default("recompute", bool(self._get("recompute_granularity")))
        if (self._get("expert_parallel_degree") > 1 or self._get("use_expert_parallel")) and self._is_dense():
            # PaddleFormers' own examples of expert parallel name a model without experts.
            note(inert=["expert parallel (the model has no experts)"])
            self.values |= {"expert_parallel_degree": 1, "use_expert_parallel": False}

    def _choose_tracker(self) -> None:
        if "logging_dir" not in self.values or "report_to" in self.values:
            return
        if is_installed("visualdl"):
            self.values["report_to"] = "visualdl"
        else:
            note(inert=["logging_dir (visualdl is not installed, and report_to names no other tracker)"])

    def _is_dense(self) -> bool:
        with suppress(UserError):  # The recipe reports a model that cannot be read.
            if "model_name_or_path" in self.values:
                return not AutoConfig.from_pretrained(self._get("model_name_or_path"), self._get("revision")).mixture
        return False

    def _get(self, name: str) -> Any:
        """Return a setting as the recipe will read it. A bad value counts as unset, and is reported later."""
        field = self._fields[name]
        with suppress(UserError):
            if name in self.values:
                return field.read(self.values[name])
        return field.fallback()

    def _implements(self, name: str) -> bool:
        return name in self._fields and self._fields[name].support is Support.IMPLEMENTED

    def _default(self, key: str, value: Any) -> None:
        if (name := own_name(key, self._fields)) and self._implements(name):
            self.values.setdefault(name, value)

    def _decide(self, key: str, **settings: Any) -> None:
        """Set what `key` stands for. As in PaddleFormers it wins over the settings themselves, but not silently."""
        for name, value in settings.items():
            if name in self.values and self._get(name) != value:
                given, cause = shown(self.values[name]), shown(self.values[key])
                note(warnings=[f"{name} is {shown(value)} and not {given}, because {key} is {cause}."])
            self.values[name] = value
