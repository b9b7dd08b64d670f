"""What `TrainingArguments` says of each process of a real job."""

import time

import pytest

from paddletrainer.arguments import TrainingArguments
from tests.equivalence.ranks import run_ranks

pytestmark = pytest.mark.slow


def read(names, **settings):
    args = TrainingArguments("unused", **settings)
    return tuple(getattr(args, name) for name in names.split())


def test_ranks_under_data_and_tensor_parallel():
    names = "process_index dataset_rank should_load_dataset should_save should_save_model_state weight_name_suffix"
    assert run_ranks(4, read, names, tensor_parallel_degree=2, distributed_dataloader=True) == [
        (0, 0, True, True, True, "tp00"),
        (1, 0, False, False, True, "tp01"),
        (2, 1, True, False, False, "tp00"),
        (3, 1, False, False, False, "tp01"),
    ]


def test_the_logical_index_ignores_the_order_of_the_axes():
    names = "logical_process_index dataset_rank optimizer_name_suffix"
    by_index = [(0, 0, "pp00_shard00"), (1, 0, "pp01_shard00"), (2, 1, "pp00_shard01"), (3, 1, "pp01_shard01")]
    settings = {"sharding": "stage1", "pipeline_parallel_degree": 2}
    assert run_ranks(4, read, names, **settings) == [by_index[index] for index in (0, 2, 1, 3)]
    assert run_ranks(4, read, names, **settings, hybrid_parallel_topo_order="sharding_first") == by_index


def find_or_make(path):
    args = TrainingArguments("unused")
    with args.main_process_first():
        if path.exists():
            return "found"
        time.sleep(0.2)
        path.touch()
        return "made"


def test_the_first_process_goes_first(tmp_path):
    assert run_ranks(4, find_or_make, tmp_path / "cache") == ["made", "found", "found", "found"]
