"""Downloads one split of a data set from the Hugging Face hub."""

import functools
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from paddletrainer.data.records.folders import check_shards
from paddletrainer.data.records.formats import check_format, is_like_data_file
from paddletrainer.data.records.hub_layout import HubLayout
from paddletrainer.errors import UserError
from paddletrainer.io.hub_requests import TIMEOUT_SECONDS, refusal
from paddletrainer.io.json_file import read_json, write_json
from paddletrainer.monitoring.messages import notice, warn_once

_NAME = re.compile(
    r"(hf://datasets/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w.+/-]*))?"
    r"(:(?P<subset>[^:]*)(:(?P<split>[\w.-]+))?)?"
)
# pandas and DuckDB name a file in this form.
_BEFORE_PATH = re.compile(r"^(hf://datasets/[\w.-]+/[\w.-]+)/")


class HubName(NamedTuple):
    """The parts of `owner/name@revision:subset:split`, of which the last three are optional."""

    repository: str
    revision: str | None
    subset: str | None
    split: str | None

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        """Return None for what looks more like a mistyped path, so that the hub is not asked about it."""
        if not (match := _NAME.fullmatch(_BEFORE_PATH.sub(r"\1:", text))):
            return None
        if text == match["repository"] and (is_like_data_file(Path(text)) or Path(text).parent.is_dir()):
            return None
        return cls(match["repository"], match["revision"], match["subset"] or None, match["split"])

    @property
    def has_splits(self) -> bool:
        """Return whether the name leaves the split open."""
        return not (self.split or is_like_data_file(Path(self.subset or "")))


def hub_files(name: HubName, split: str, field: str, cache: Path) -> tuple[list[Path], str]:
    """Return the downloaded files of the split, unless `name` has a split of its own, and their commit."""
    try:
        layout = _layout(name.repository, name.revision, cache)
        files = _download(layout, layout.files_of(name.subset, name.split or split))
    except UserError as error:
        raise UserError(f"{field}: {error}") from None
    check_shards(files, field, were_named=True)
    for file in files:
        check_format(file)
    return files, layout.commit


@functools.cache  # All splits of a run come from one commit.
def _layout(repository: str, revision: str | None, cache: Path) -> HubLayout:
    """Ask the hub, or else take its last answer. The downloaded files alone do not show whether some are missing."""
    import huggingface_hub as hub  # It is slow to import, and files do not need it.

    stored = cache / "hub" / quote(f"{repository}@{revision}.json", safe="")
    try:
        info = hub.dataset_info(repository, revision=revision, timeout=TIMEOUT_SECONDS)
    except Exception as error:  # The errors of the hub's HTTP library have no base class in common with its own.
        with suppress(UserError, TypeError):
            layout = HubLayout(**read_json(stored))
            warn_once(f"{repository}: {_cause(error, revision)}. The commit {layout.commit[:8]} is used, as before.")
            return layout
        raise UserError(
            f"{repository} does not exist in {Path.cwd()}, and {_cause(error, revision)}. "
            "Give a data file or a folder of them."
        ) from None
    configs = info.card_data.get("configs") if info.card_data else None
    configs = [config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else []
    layout = HubLayout(repository, str(info.sha), [file.rfilename for file in info.siblings or ()], configs)
    with suppress(OSError):  # Only a run without the hub needs it.
        stored.parent.mkdir(parents=True, exist_ok=True)
        write_json(stored, asdict(layout))
    return layout


def _download(layout: HubLayout, files: list[str]) -> list[Path]:
    import huggingface_hub as hub

    name, commit = layout.name, layout.commit
    cached = [hub.try_to_load_from_cache(name, file, revision=commit, repo_type="dataset") for file in files]
    missing = sum(not isinstance(path, str) for path in cached)
    # Also said without a download, since the name may be a path that was meant for another working directory.
    notice(
        f"{name} is not a path in {Path.cwd()}, so it is the data set on the Hugging Face hub, at the commit "
        f"{commit[:8]}. Files to download: {missing:,} of {len(files):,}."
    )
    try:
        return [Path(hub.hf_hub_download(name, file, repo_type="dataset", revision=commit)) for file in files]
    except Exception as error:
        raise UserError(f"{name} cannot be downloaded: {_cause(error, None)}.") from None


def _cause(error: Exception, revision: str | None) -> str:
    if refused := refusal(error, f"data set at the revision {revision!r}" if revision else "data set"):
        return refused
    if isinstance(error, OSError) and error.filename:
        return str(error)
    return f"the Hugging Face hub cannot be reached ({type(error).__name__})"
