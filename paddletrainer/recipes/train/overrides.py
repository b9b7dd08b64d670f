"""PaddleFormers' command replaces a config's keys with words of the form `key=value`."""

import re
from collections.abc import Sequence
from itertools import pairwise

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_BARE_FLAG = re.compile(r"--[^=]+")


def as_flags(argv: Sequence[str]) -> list[str]:
    """Turn each `key=value` after the config into `--key=value`, unless it is the value of the flag before it."""
    rest = [
        f"--{word}" if _ASSIGNMENT.fullmatch(word) and not _BARE_FLAG.fullmatch(before) else word
        for before, word in pairwise(argv)
    ]
    return [*argv[:1], *rest]
