import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import paddletrainer
from paddletrainer import cli
from paddletrainer.errors import UserError

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("argv", "status", "text"),
    [
        (["--version"], 0, paddletrainer.__version__),
        ([], 0, "finetune"),
        (["finetuen"], 2, "Did you mean finetune?"),
        (["sft"], 2, "Did you mean finetune?"),
        (["job.yaml"], 2, "paddletrainer finetune job.yaml"),
        (["serve"], 2, "The commands are: finetune, "),
    ],
)
def test_the_command_describes_itself(capsys, argv, status, text):
    with pytest.raises(SystemExit) as exit_:
        cli.main(argv)
    assert exit_.value.code == status
    assert text in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_help(capsys, name):
    with pytest.raises(SystemExit) as exit_:
        pkgutil.resolve_name(cli.COMMANDS[name].target)(["--help"])
    assert not exit_.value.code
    assert name in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "status", "text"),
    [(UserError("Mend it."), 1, "error: Mend it.\n"), (KeyboardInterrupt, 130, "interrupted\n")],
)
def test_the_users_own_doing_gets_no_traceback(capsys, error, status, text):
    def command(_):
        raise error

    assert cli.run(command, []) == status
    assert capsys.readouterr().err == text


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [["-m", "paddletrainer", "finetune"], ["-m", "llm.run_finetune"], ["llm/run_dpo.py"], ["llm/run_pretrain.py"]],
)
def test_a_misspelt_flag_is_refused_without_importing_paddle(start):
    argv = [sys.executable, "-X", "importtime", *start, "--lerning_rate", "1"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "Did you mean --learning_rate?" in done.stderr
    assert "Traceback" not in done.stderr
    assert "paddle.base" not in done.stderr
