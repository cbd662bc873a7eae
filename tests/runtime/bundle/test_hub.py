"""Bundles on a hub, through the real client and a mock hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from hcedge import BundleError, Classifier
from hcedge.bundle.index import Bundle

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        revision, _, name = self.path.removeprefix("/team/name/resolve/").partition("/")
        commit = self.server.branches.get(unquote(revision), revision)
        if commit not in self.server.commits or not (path := self.server.commits[commit] / name).is_file():
            self.send_response(404)
            self.send_header("X-Error-Code", "RevisionNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()
            return None
        data = path.read_bytes()
        self.send_response(200)
        for header, value in {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}.items():
            self.send_header(header, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return name, data

    def do_GET(self):
        if found := self.do_HEAD():
            self.server.fetched.append(found[0])
            self.wfile.write(found[1])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(bundle, tmp_path, monkeypatch):
    """Its second commit has another threshold."""
    second = shutil.copytree(bundle, tmp_path / "second")
    index = json.loads((second / "bundle.json").read_text())
    index["outputs"][0]["threshold"] = 0.25
    (second / "bundle.json").write_text(json.dumps(index))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.branches = {FIRST: bundle, SECOND: second}, {"main": FIRST, "refs/pr/1": SECOND}
        server.requests, server.fetched, server.cache = [], [], tmp_path / "hub"
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_variant_that_runs_is_fetched_and_only_once(hub, bundle, memes, reference_scores):
    for _ in range(2):
        result = Classifier("hf://team/name", "cpu", "fp32").predict(memes[0].image, memes[0].caption)
        assert result.score == pytest.approx(reference_scores[0], abs=1e-4)
    (variant,) = (variant for variant in Bundle.read(bundle).variants if variant.name == "cpu-fp32")
    assert sorted(hub.fetched) == sorted(
        ["bundle.json", "tokenizer.json", "tokenizer-overrides.json", *(file.path for file in variant.files)]
    )
    assert all(path.startswith("/team/name/resolve/") for path in hub.requests)


def test_a_revision_is_honoured_and_a_branch_is_looked_up_at_each_load(hub):
    def threshold(name):
        return Classifier(name, "cpu").outputs[0].threshold

    assert [threshold(f"hf://team/name{at}") for at in ("", "@refs/pr/1", f"@{SECOND}")] == [0.5, 0.25, 0.25]
    hub.branches["main"] = SECOND
    assert threshold("hf://team/name") == 0.25
    assert {path.split("/")[4] for path in hub.requests if not path.endswith("bundle.json")} == {FIRST, SECOND}


@pytest.mark.parametrize("name", ["hf://team/name@absent", "hf://team/name/and/more", "hf://"])
def test_a_wrong_name_is_a_bundle_error(hub, name):
    with pytest.raises(BundleError):
        Classifier(name)


def test_the_hubs_cache_opens_with_no_request_and_a_link_elsewhere_is_refused(hub, tmp_path):
    Classifier("hf://team/name", "cpu")
    snapshot = hub.cache / "models--team--name" / "snapshots" / FIRST
    hub.requests.clear()
    link = snapshot / "tokenizer.json"
    assert link.is_symlink()
    Classifier(snapshot, "cpu")
    assert hub.requests == []
    outside = Path(shutil.copy(link, tmp_path / "outside"))
    link.unlink()
    link.symlink_to(outside)
    with pytest.raises(BundleError, match="link out of the bundle"):
        Classifier(snapshot, "cpu")


def test_the_commands_take_a_hubs_name(hub, cli, memes):
    described = json.loads(cli("info", "hf://team/name", "--json").stdout)
    assert (described["verified"], hub.fetched) == (False, ["bundle.json"])
    assert "score" in json.loads(cli("predict", "hf://team/name", memes[0].image, "--text", "tea").stdout)
