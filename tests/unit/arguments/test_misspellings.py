import random
import re
from dataclasses import dataclass

import pytest

from paddletrainer.arguments import PdArgumentParser, SchedulerType, Settings, inert, planning, setting
from paddletrainer.arguments.fields import Support, describe, meanings_of
from paddletrainer.arguments.misspellings import key_suggestion
from paddletrainer.arguments.names import FOREIGN_KEYS
from paddletrainer.arguments.options import option_words
from paddletrainer.arguments.values import Expected, convert
from paddletrainer.errors import UserError
from paddletrainer.recipes.schema import RECIPES, argument_classes


def fields_of(recipe):
    return [field for cls in argument_classes(recipe) for field in describe(cls).values()]


def offered(message):
    return next(iter(re.findall(r"Did you mean (?:--)?(\w+)\?", str(message))), None)


MEANT = {
    "wieght_decay": "weight_decay",
    "learningRate": "learning_rate",
    "outputdir": "output_dir",
    "grad_accum_steps": "gradient_accumulation_steps",
    "use_rslora": "rslora",
    "lora_r": "lora_rank",
    "lora_target": "target_modules",
    "cutoff_len": "max_length",
    "max_seq_lenght": "max_length",
    "max_samples": "max_train_samples",
    "packng": "zero_padding",
}
UNRELATED = """qlora adam_beta3 fp8 tf32 min_length max_target_length
    loss_scale galore_rank vit_lr eval_dataset_type stage use_flash_atention
    neftune_alpha unified_checkpont to_statik global_batch_size save_safetensors"""


@pytest.mark.parametrize(("key", "meant"), [*MEANT.items(), *((key, None) for key in UNRELATED.split())])
def test_a_key_gets_the_setting_that_was_meant_or_none(key, meant):
    assert offered(key_suggestion(key, meanings_of(fields_of("finetune")))) == meant


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_a_slip_of_one_letter_leads_to_its_own_setting_if_that_is_implemented(recipe):
    fields, draw = fields_of(recipe), random.Random(0)
    meanings, found = meanings_of(fields), []
    for field in (field for field in fields if field.name not in FOREIGN_KEYS):
        name, at = field.name, draw.randrange(1, len(field.name))
        offer = offered(key_suggestion(name[:at] + name[at] + name[at:], meanings))
        assert offer in (None, name if field.support is Support.IMPLEMENTED else None)
        found += [offer is not None] * (field.support is Support.IMPLEMENTED)
    assert sum(found) > 0.9 * len(found)


def test_every_foreign_key_leads_to_an_implemented_setting():
    implemented = {meaning for recipe in RECIPES for meaning in meanings_of(fields_of(recipe)).values()}
    assert {name for names in FOREIGN_KEYS.values() for name in names} <= implemented


@dataclass
class Script(Settings):
    warmup_steps: int = setting(0, "")
    shuffle_rows: bool = setting(True, "")
    fused_linear: bool = inert(True, "")


@pytest.mark.parametrize(("key", "meant"), [("warmup_stpes", "warmup_steps"), ("fused_liner", None)])
def test_keys_flags_and_keywords_get_the_same_suggestion(key, meant):
    parser = PdArgumentParser(Script)
    for attempt in (lambda: parser.parse_dict({key: 1}), lambda: parser.parse_command([f"--{key}", "1"])):
        with planning(1), pytest.raises(UserError, match=key) as caught:
            attempt()
        assert offered(caught.value) == meant
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{key}'") as caught:
        Script(**{key: 1})
    assert offered(caught.value) == meant


@pytest.mark.parametrize(("flag", "meant"), [("--no_shufle_rows", "no_shuffle_rows"), ("--no_fused_liner", None)])
def test_negated_flags(flag, meant):
    with pytest.raises(UserError) as caught:
        PdArgumentParser(Script).parse_command([flag])
    assert offered(caught.value) == meant


def test_an_inert_option_word_is_not_offered():
    with pytest.raises(Expected) as caught:
        option_words("sharding_parallel_config")("split_parm")
    assert offered(caught.value) is None


@pytest.mark.parametrize(
    ("value", "meant"), [("cosin", "cosine"), ("inverse-sqrt", "inverse_sqrt"), ("cosine_with_restarts", None)]
)
def test_a_value_is_suggested_by_the_same_rules_as_a_key(value, meant):
    with pytest.raises(Expected, match="one of linear, cosine") as caught:
        convert(value, SchedulerType)
    assert offered(caught.value) == meant
