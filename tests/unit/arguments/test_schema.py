import json

import pytest

from paddletrainer.arguments import PdArgumentParser, TrainingArguments, collecting, planning
from paddletrainer.recipes.schema import RECIPES, argument_classes, main
from tests.unit.arguments import reference_page

jsonschema = pytest.importorskip("jsonschema")


@pytest.fixture
def validator(capsys):
    def load(*argv):
        main(list(argv))
        return jsonschema.Draft7Validator(json.loads(capsys.readouterr().out))

    return load


def test_the_reference_page_is_current():
    assert reference_page.PAGE.read_text(encoding="utf-8") == reference_page.page(), reference_page.__doc__


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_the_schema_is_valid_and_takes_its_own_defaults(validator, recipe):
    checker = validator(*[recipe] * bool(recipe))
    jsonschema.Draft7Validator.check_schema(checker.schema)
    properties = checker.schema["properties"]
    checker.validate({name: entry["default"] for name, entry in properties.items() if "default" in entry})
    assert all(entry["description"] for name, entry in properties.items() if name != "$schema")


def test_saved_arguments_are_valid(validator):
    with planning(4):
        args = TrainingArguments("o", sharding="stage2", tensor_parallel_degree=2, unified_checkpoint=True)
    validator().validate(args.to_dict())


def test_the_schema_and_the_parser_agree(validator):
    good = [
        {"$schema": "schema.json", "do_train": 1, "learning_rate": "3e-5", "run_name": None},
        {"sharding": True, "report_to": "none", "label_names": "y", "skip_data_intervals": [[1, 2]]},
        {"sharding": "stage2 offload", "tensor_parallel_config": "sync_grad,sync_param", "to_static": False},
        {"tensor_model_parallel_size": 1, "sep_parallel_degree": 1, "resume_from_checkpoint": True},
    ]
    bad = [
        {"lerning_rate": 1},
        {"learning_rate": "fast"},
        {"learning_rate": -1},
        {"learning_rate": None},
        {"max_steps": 1.5},
        {"do_train": "maybe"},
        {"lr_scheduler_type": "cos"},
        {"sharding": "stage4"},
        {"tensor_parallel_config": "sync_gradsync_param"},
        {"skip_data_intervals": [1, 2]},
        {"optim": "adafactor"},
        {"to_static": True},
        {"sep_parallel_degree": 2},
    ]
    checker, parser = validator(), PdArgumentParser(TrainingArguments)
    for settings in good + bad:
        with collecting() as found:
            parser.parse_dict({"output_dir": "o"} | settings)
        assert checker.is_valid(settings) == (not found.problems) == (settings in good), settings


def test_the_schema_flags_in_paddlenlps_configs_only_what_the_parser_does(validator, shared):
    files = sorted((shared / "paddlenlp" / "configs").glob("*/*.json"))
    checkers = {recipe: validator(recipe) for recipe in RECIPES}
    parsers = {recipe: PdArgumentParser(argument_classes(recipe)) for recipe in RECIPES}
    accepted = 0
    for file in files:
        recipe = next((recipe for recipe in RECIPES if recipe in file.name), "finetune")
        with planning(32), collecting() as found:
            parsers[recipe].parse_command([str(file)])
        accepted += not found.problems
        assert found.problems or checkers[recipe].is_valid(json.loads(file.read_bytes())), file
    assert accepted > 0.7 * len(files)
