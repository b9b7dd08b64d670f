"""Against a stand-in for the hub on loopback."""

import functools
import http.server
import socket
import threading

import pytest
from huggingface_hub import HfApi, constants

from paddletrainer.errors import UserError
from paddletrainer.models.weights import hub


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    for name in ("_from_hub", "_listing"):
        monkeypatch.setattr(hub, name, functools.cache(getattr(hub, name).__wrapped__))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return lambda port: monkeypatch.setattr(
        "huggingface_hub.model_info", HfApi(f"http://127.0.0.1:{port}", token=False).model_info
    )


@pytest.fixture
def silent_hub(hub_at, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hub_at(listener.getsockname()[1])
        yield


def test_a_silent_hub_names_the_flag_for_a_folder(silent_hub):
    with pytest.raises(UserError, match=r"hub cannot be reached.*--model_name_or_path"):
        hub.resolve("someone/model")


def test_an_earlier_download_serves_without_the_hub(silent_hub, tmp_path):
    repository, commit = tmp_path / "models--someone--model", "a" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    (snapshot / "config.json").touch()
    assert hub.resolve("someone/model", weights=False) == snapshot
    with pytest.raises(UserError, match="cannot be reached"):
        hub.resolve("someone/model")
    (snapshot / "model.safetensors").touch()
    assert hub.resolve("someone/model") == snapshot


def test_an_unknown_name(hub_at):
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as server:
        hub_at(server.server_port)
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(UserError, match="has no such model"):
            hub.resolve("someone/model")


@pytest.mark.parametrize("name", ["./missing", "/no/such/folder", "a/b/c", ""])
def test_a_path_is_not_looked_for_on_the_hub(name):
    with pytest.raises(UserError, match="There is no folder"):
        hub.resolve(name)


def test_a_file_is_not_a_folder():
    with pytest.raises(UserError, match="is a file"):
        hub.resolve(__file__)


def test_a_download_draws_no_bar_into_a_pipe(capsys):
    assert list(hub._terminal_bar()(range(3), desc="Fetching")) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")
