"""The peers' interpreters. Each peer lives in an environment of its own under .peers/, installed on first use."""

import os
import subprocess
import venv
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".peers"
GPU_INDEX = "https://www.paddlepaddle.org.cn/packages/stable/cu126/"
VARIABLES = {"transformers": "TRANSFORMERS_PYTHON", "paddlenlp": "PADDLENLP_PYTHON"}


def requirements(peer, device):
    if peer == "transformers":
        return ["torch==2.13.0", "transformers", "accelerate", "peft"]
    paddle = ["paddlepaddle==3.3.1"] if device == "cpu" else ["paddlepaddle-gpu==3.3.1", "--extra-index-url", GPU_INDEX]
    # PaddleNLP does not import without the last four.
    return [*paddle, "paddlenlp==3.0.0b4", "pip", "setuptools", "aistudio-sdk==0.2.6", "pyarrow<21"]


def python_of(peer, device="cpu"):
    """The interpreter that the peer's variable names, which is set here if the user has not."""
    if not os.environ.get(VARIABLES[peer]):
        folder = FOLDER / f"{peer}-{device}"
        if not (folder / "installed").exists():
            print(f"Installing {peer} into {folder}", flush=True)
            venv.create(folder, with_pip=True)
            subprocess.run(
                [folder / "bin/python", "-m", "pip", "install", "-q", *requirements(peer, device)], check=True
            )
            (folder / "installed").touch()
        os.environ[VARIABLES[peer]] = str(folder / "bin/python")
    return os.environ[VARIABLES[peer]]
