import json
import os
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("job", ["bert", "llama", "t5"])]


@pytest.fixture(scope="module")
def results(paddlenlp_python, tmp_path_factory):
    script = Path(__file__).with_name("peer_job.py")
    done = subprocess.run(
        [paddlenlp_python, script, tmp_path_factory.mktemp("peer")],
        env=os.environ | {"PYTHONPATH": str(script.parents[2])},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_losses_and_metrics_are_paddlenlps(results, job):
    theirs, ours = results[job]
    assert len(ours["losses"]) == 4
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5)
    assert {key: ours["metrics"][key] for key in theirs["metrics"]} == pytest.approx(theirs["metrics"], rel=1e-5)


def test_events_are_paddlenlps(results, job):
    theirs, ours = results[job]
    assert ours["events"] == theirs["events"]


def test_paddlenlp_loads_the_saved_model(results, job):
    assert results[job][1]["reloads"]
