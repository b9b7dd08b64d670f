"""`check` for mixtures of experts, expert parallel and context parallel."""

import itertools
import json

import pytest

from paddletrainer.distributed import grid
from paddletrainer.distributed.layout import ORDERS, Layout
from paddletrainer.recipes.check import main
from paddletrainer.recipes.check.cluster import Cluster
from tests.conftest import ROOT
from tests.unit.models.tiny import REFERENCE
from tests.unit.recipes.pretraining import as_flags
from tests.unit.recipes.test_check import GIB, check, settings  # noqa: F401

pytestmark = pytest.mark.slow

# ruff: noqa: F811

ERNIE, QWEN, DEEPSEEK = (
    ROOT / "llm/config/models" / name for name in ("ernie-4.5-21b-a3b", "qwen3-30b-a3b", "deepseek-v3")
)
# All parameters and those of routed experts, as transformers counts them. It leaves out DeepSeek's correction biases.
TOTAL = {ERNIE: 21_825_437_888, QWEN: 30_532_122_624, DEEPSEEK: 671_026_404_352 + 58 * 256}
ROUTED = {ERNIE: 20_384_317_440, QWEN: 28_991_029_248, DEEPSEEK: 653_908_770_816}
JOB = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "max_seq_length": 4096}
JOB |= {"gradient_accumulation_steps": 4}


@pytest.mark.parametrize(("model", "used"), [(ERNIE, 6 / 64), (QWEN, 8 / 128), (DEEPSEEK, 8 / 256)])
def test_total_and_active_parameters(check, model, used):
    found = check("pretrain", model_name_or_path=model)
    assert (found["parameters"], found["active_parameters"]) == (
        TOTAL[model],
        TOTAL[model] - (1 - used) * ROUTED[model],
    )


def test_the_text_gives_active_parameters_only_for_experts(settings, capsys):
    main(["pretrain", *as_flags(settings["pretrain"] | {"model_name_or_path": QWEN})])
    assert "30,532,122,624 parameters, of which a token uses 3,353,032,704\n" in capsys.readouterr().out
    main(["pretrain", *as_flags(settings["pretrain"])])
    assert "8,030,261,248 parameters\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "common", "routed"),
    [
        ({"expert_parallel_degree": 8}, (2, 4, 12), (2 / 8, 4 / 8, 12 / 8)),
        ({"tensor_parallel_degree": 4}, (2 / 4, 4 / 4, 12 / 4), (2, 4, 12)),
        ({"context_parallel_degree": 8, "expert_parallel_degree": 2}, (2, 4, 12), (2 / 2, 4 / 2, 12 / 2)),
        ({"sharding": "stage1", "expert_parallel_degree": 2}, (2, 4, 12 / 8), (2 / 2, 4 / 2, 12 / 8)),
        ({"sharding": "stage2", "context_parallel_degree": 4}, (2, 4 / 2, 12 / 2), (2, 4 / 8, 12 / 8)),
        ({"sharding": "stage3", "tensor_parallel_degree": 2}, (2 / 8, 4 / 8, 12 / 8), (2 / 8, 4 / 8, 12 / 8)),
    ],
)
def test_bytes_per_parameter(check, changes, common, routed):
    memory = check("pretrain", model_name_or_path=QWEN, nproc=8, **JOB | changes)["memory"]
    expected = [a * (TOTAL[QWEN] - ROUTED[QWEN]) + b * ROUTED[QWEN] for a, b in zip(common, routed, strict=True)]
    assert [memory[name] for name in ("weights", "gradients", "optimizer")] == pytest.approx(expected, rel=0.002)


def test_adapters_of_experts_are_divided_with_them(check):
    attention, expert = 2 * (2048 + 4096) + 2 * (2048 + 512), 3 * (2048 + 768)
    memory = check("finetune", model_name_or_path=QWEN, lora=True, nproc=4, expert_parallel_degree=4)["memory"]
    assert memory["gradients"] == 4 * 8 * 48 * (attention + 128 // 4 * expert)


@pytest.mark.parametrize(
    ("model", "job", "words"),
    [
        (ERNIE, {"nproc": 8}, "expert parallel 8"),
        (QWEN, {"nproc": 8, "max_seq_length": 131072}, "context"),
        (DEEPSEEK, {"nproc": 256}, "pipeline"),
    ],
)
def test_layouts_are_found_and_each_is_what_its_flags_select(check, model, job, words):
    job = JOB | job | {"model_name_or_path": model}
    layouts = check("pretrain", device_memory="80GB", **job)["layouts"]
    assert layouts[0]["memory"]["total"] <= 72 * GIB
    for option in layouts[0], layouts[-1], next(each for each in layouts if words in each["layout"]):
        again, figures = check("pretrain", **job | option["settings"]), ("layout", "memory", "estimated_seconds")
        assert again["problems"] == []
        assert [again[name] for name in figures] == [option[name] for name in figures]


def test_a_remedy_uses_the_new_axes(check):
    job = JOB | {"model_name_or_path": DEEPSEEK, "nproc": 64, "device_memory": "80GB"}
    (more,) = [each for each in check("pretrain", **job)["remedies"] if each["changes"][0] == "more devices"]
    assert more["settings"]["nproc"] == 256 and more["settings"]["expert_parallel_degree"] > 1
    assert check("pretrain", **job | more["settings"])["problems"] == []


def test_the_all_to_all_of_experts_is_waited_for(check):
    def waiting(devices):
        job = JOB | {"model_name_or_path": QWEN, "nproc": devices, "expert_parallel_degree": devices}
        return check("pretrain", **job)["estimated_seconds"]["waiting"]

    # Each of 4 micro-batches sends 8 rows for each token, 4 times in each of 48 layers.
    calls, size = 4 * 4 * 48, 4096 * 8 * 2048 * 2
    assert waiting(8) == pytest.approx(calls * (20e-6 + size * 7 / 8 / 350e9), rel=0.05)
    assert waiting(32) == pytest.approx(calls * (100e-6 + size * 31 / 32 / 45e9), rel=0.05)


def test_context_parallel_divides_activations_and_time(check):
    job = JOB | {"max_seq_length": 131072}
    alone, divided = check("pretrain", **job), check("pretrain", nproc=8, context_parallel_degree=8, **job)
    assert 7.5 < alone["memory"]["activations"] / divided["memory"]["activations"] < 8
    assert 7.5 < alone["estimated_seconds"]["total"] / divided["estimated_seconds"]["total"] < 8
    assert divided["memory"]["optimizer"] == alone["memory"]["optimizer"] and not divided["warnings"]


def test_heads_that_do_not_divide_are_pointed_out(check):
    (warning,) = check("pretrain", model_name_or_path=ERNIE, nproc=16, context_parallel_degree=16)["warnings"]
    assert "20 attention heads" in warning and "a degree of 10" in warning


def test_context_parallel_is_not_offered_for_linear_attention(check, tmp_path):
    config = json.loads((REFERENCE / "qwen3_5/config.json").read_text()) | {"max_position_embeddings": 32768}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = check("pretrain", model_name_or_path=tmp_path, nproc=4, max_seq_length=32768, device_memory="1TB")
    assert {option["settings"]["context_parallel_degree"] for option in found["layouts"]} == {1}


@pytest.mark.parametrize("order", ORDERS)
def test_a_group_has_the_slower_network_if_its_ranks_span_machines(order):
    for data, sharding, context, tensor, pipeline, expert in itertools.product((1, 2), repeat=6):
        degrees = {"data": data, "sharding": sharding, "context": context, "tensor": tensor, "pipeline": pipeline}
        layout = Layout(**degrees, expert=expert**2, sharding_stage=sharding - 1, order=order)
        if layout.stage_ranks % layout.expert:
            continue
        rings = Cluster(layout.processes, per_machine=4).rings(layout)
        groups = [
            *((getattr(rings, axis), grid.along(layout, axis)) for axis in ("tensor", "context", "pipeline")),
            (rings.common.sharding, grid.along(layout, "sharding")),
            (rings.common.same_share, grid.along(layout, "data", "context")),
            (rings.expert, grid.along_experts(layout, "expert")),
            (rings.routed.sharding, grid.along_experts(layout, "sharding")),
            (rings.routed.same_share, grid.along_experts(layout, "data")),
        ]
        for ring, partition in groups:
            spans = any(len({rank // 4 for rank in ranks}) > 1 for ranks in partition)
            assert ring.ranks == len(partition[0])
            assert ring.ranks == 1 or (ring.network.bytes_per_second < 100e9) == spans, layout
