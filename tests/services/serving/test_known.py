"""Moderators' decisions over HTTP."""

import hashlib
import shutil
import signal

import pytest

from hcedge import Classifier
from hcedge.serving import create_app
from tests.services.serving.servers import TOKEN, eventually, get, logged, metric, outcome, post, send, serving


def remember(server, pair, **fields):
    return post(server, pair[0], route="/v1/known", data={"text": pair[1], **fields})


def forget(server, *ids, **notes):
    return send(server, "DELETE", "/v1/known", params={"id": ids, **notes})


def test_a_decision_holds_from_the_next_request_in_every_process_until_it_is_forgotten(server, bundle, pair):
    before, name = post(server, *pair).json(), "cases/thé 7?&"
    with Classifier(bundle, "cpu", "fp32", known=server.known) as other:
        for label in (1, 0):
            answer = remember(server, pair, label=label, id=name).json()
            assert answer == {"id": name, "label": label, "model": before["model"]}
            after = post(server, *pair).json()
            assert (after["label"], after["match"]["id"], after["score"]) == (label, name, before["score"])
            assert other.predict(*pair).match.label == label
            assert metric(server, f'hcedge_matched_total{{label="{label}"}}') >= 1
        assert forget(server, name).json() == {"id": name, "model": before["model"]}
        assert (post(server, *pair).json(), other.predict(*pair).match) == (before, None)
        assert forget(server, name).status_code == 404
        generated = other.remember(*pair, label=1)
    assert post(server, *pair).json()["match"]["id"] == remember(server, pair, label=1).json()["id"] == generated
    assert forget(server, generated).ok


def test_a_bad_decision_is_refused_and_changes_nothing(server, pair):
    refused = [remember(server, pair, label=label) for label in (None, "", "2", "yes", ["0", "1"])]
    refused += [remember(server, (b"junk", "tea"), label=1), remember(server, pair, label=1, id="")]
    refused += [forget(server), forget(server, "a", "b")]
    assert [response.status_code for response in refused] == [422] * len(refused)
    assert "match" not in post(server, *pair).json()


def test_the_history_is_paged_and_says_who_decided_and_why(server, bundle, memes):
    def page(**query):
        return get(server, "/v1/known", params=query).json()

    before = page(limit=1000)
    start = max((line["number"] for line in before["history"]), default=0)
    pairs = [(meme.image.read_bytes(), meme.caption) for meme in memes[1:4]]
    for number, pair in enumerate(pairs):
        assert remember(
            server, pair, label=1, id=f"paged-{number}", moderator="Zoë", reason="a report", source="forum"
        ).ok
    assert forget(server, "paged-0", moderator="night shift", reason="an appeal").ok
    first = page(after=start, limit=2)
    last = page(after=first["next"], limit=2)
    erased, kept, _, forgotten = first["history"] + last["history"]
    assert last["next"] is None
    assert [kept[name] for name in ("id", "moderator", "reason", "source")] == ["paged-1", "Zoë", "a report", "forum"]
    assert (kept["file_hash"], erased["file_hash"]) == (hashlib.sha256(pairs[1][0]).hexdigest(), None)
    assert [forgotten[name] for name in ("action", "moderator", "reason")] == ["forgotten", "night shift", "an appeal"]
    with Classifier(bundle, "cpu", "fp32", known=server.known) as other:
        assert first["digest"] == last["digest"] == other.known.digest() != before["digest"]
        other.forget("paged-1", "paged-2")
    assert page()["digest"] == before["digest"]
    for query in ({"limit": 0}, {"limit": 1001}, {"after": 2**64}, {"page": 2}):
        assert outcome(get(server, "/v1/known", params=query)) == (422, "wrong_call")


@pytest.fixture(scope="module")
def guarded(bundle, tmp_path_factory):
    """A server with a moderator token, and a folder that holds only its known memes."""
    (token := tmp_path_factory.mktemp("token") / "token").write_bytes("\ufeffmoderate\r\n".encode())
    folder = tmp_path_factory.mktemp("guarded")
    with serving(bundle, "--known", folder / "known", "--moderator-token-file", token) as started:
        started.folder, started.moderator = folder, {"headers": {"Authorization": "Bearer moderate"}}
        yield started


def test_with_a_moderator_token_the_other_can_only_score_and_read_metrics(guarded, fp32, pair):
    for response in (remember(guarded, pair, label=0), forget(guarded, "a"), get(guarded, "/v1/known")):
        assert outcome(response) == (403, "forbidden")
    assert post(guarded, *pair).ok and get(guarded, "/metrics").ok and post(guarded, *pair, **guarded.moderator).ok
    assert get(guarded, "/v1/known", **guarded.moderator).status_code == 200
    assert outcome(get(guarded, "/v1/known", headers={})) == (401, "unauthorised")
    with pytest.raises(ValueError, match="must differ"):
        create_app(fp32, token=TOKEN, moderator_token=TOKEN)


def test_a_deleted_file_takes_the_server_out_of_service_until_it_is_restored(guarded, pair, tmp_path):
    assert post(guarded, pair[0], route="/v1/known", data={"text": pair[1], "label": 1}, **guarded.moderator).ok
    assert post(guarded, *pair).json()["match"]["label"] == 1
    for path in list(guarded.folder.iterdir()):
        shutil.move(path, tmp_path)
    eventually(lambda: outcome(get(guarded, "/health")) == (503, "bad_known_file"), seconds=5)
    guarded.process.send_signal(signal.SIGHUP)
    logged(guarded.process, "The reload failed")
    assert (list(guarded.folder.iterdir()), get(guarded, "/health").status_code) == ([], 503)
    refused = post(guarded, *pair)
    assert (outcome(refused), str(guarded.folder) in refused.text) == ((500, "bad_known_file"), False)
    for path in list(tmp_path.iterdir()):
        shutil.move(path, guarded.folder)
    eventually(lambda: get(guarded, "/health").ok)
    assert post(guarded, *pair).json()["match"]["label"] == 1
