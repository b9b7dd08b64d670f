import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests import simulator

# Tests run side by side and fork ranks, so each process keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Tolerances are for true float32.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
# So that `bf16` means the same on every CPU. The tests of a CPU's bfloat16 products turn those on themselves.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE")
# No tracker may reach a server, whichever test or example turns it on, and whoever is logged in on this machine.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SWANLAB_MODE="offline")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for address in "MLFLOW_TRACKING_URI", "SWANLAB_WEBHOOK":
    os.environ.pop(address, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


def pytest_addoption(parser):
    parser.addoption("--record-peers", action="store_true", help="store the peers' answers in tests/compat/recorded")
    parser.addoption("--simulator", action="store_true", help="run the tests on the simulated accelerator")
    parser.addoption("--sweeps", action="store_true", help="also run the cases that are marked `sweep`")


def pytest_configure(config):
    config.addinivalue_line("markers", "peer: compares with PaddleNLP, transformers or peft, live or recorded")
    config.addinivalue_line("markers", "simulator: needs --simulator. `make test` runs these in a second pass")
    config.addinivalue_line("markers", "lengthy: left out of the second pass, so only `make test-simulator` runs it")
    config.addinivalue_line("markers", "sweep: one more case of a kind that is tested anyway. It needs --sweeps")
    config.addinivalue_line("markers", "cpu_only(reason): is about the CPU itself, so --simulator skips it")
    if config.getoption("--simulator") and not simulator.obstacle():
        from paddletrainer.backend import runtime

        assert "paddle" not in sys.modules or "CUSTOM_DEVICE_ROOT" in os.environ, "Paddle was imported too early"
        os.environ.update(simulator.environment())
        runtime.load_paddle()
        simulator.set_up()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sweeps"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]


def pytest_runtest_setup(item):
    if item.config.getoption("--simulator"):
        simulator.require()
        if mark := item.get_closest_marker("cpu_only"):
            pytest.skip(mark.args[0])
    elif item.get_closest_marker("simulator"):
        pytest.skip("needs the option --simulator")


@pytest.fixture(autouse=True)
def default_device(pytestconfig):
    """A test that selects the CPU must not take the later ones off the simulator."""
    yield
    if pytestconfig.getoption("--simulator"):
        from paddletrainer.backend import generators

        sys.modules["paddle"].set_device(simulator.DEVICE)
        generators.follow_device()


@pytest.fixture(scope="module", autouse=True)
def fresh_ranks():
    """The tests of one file share their processes."""
    yield
    if ranks := sys.modules.get("tests.equivalence.ranks"):
        ranks.close_ranks()


@pytest.fixture(autouse=True)
def forget_warnings():
    from paddletrainer.monitoring import messages

    messages.begin_run()
    messages._warned.clear()


@pytest.fixture(scope="session")
def shared():
    """The folder of public data and PaddleNLP's own files, beside the checkout."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the folder ../shared")
    return folder


def peer_python(config, variable, package):
    if not os.environ.get(variable):
        stop = pytest.fail if config.getoption("--record-peers") else pytest.skip
        stop(f"needs {variable}, the interpreter of an environment with {package}")
    return os.environ[variable]


@pytest.fixture(scope="session")
def transformers_python(pytestconfig):
    return peer_python(pytestconfig, "TRANSFORMERS_PYTHON", "transformers and peft")


@pytest.fixture(scope="session")
def paddleformers_python(pytestconfig):
    return peer_python(pytestconfig, "PADDLEFORMERS_PYTHON", "paddleformers")


@pytest.fixture(scope="session")
def paddlenlp_python(pytestconfig):
    return peer_python(pytestconfig, "PADDLENLP_PYTHON", "paddlenlp")
