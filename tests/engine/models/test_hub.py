"""Repositories as sources, against a stand-in for the hub."""

import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

from tests.engine.models import puller, tiny
from tests.engine.models.stand_in_hub import REPO
from warmlane_engine.models.pull import cached
from warmlane_engine.models.shards import shards


@pytest.fixture
def model(tiny_gguf):
    return tiny_gguf.read_bytes()


def pulled(source):
    result = puller.run(source)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.removesuffix("\n"))


def error(source, max_file_bytes=0):
    result = puller.run(source, max_file_bytes)
    lines = [line for line in result.stderr.splitlines() if line != f"Downloading {REPO}"]
    assert (result.returncode, result.stdout, len(lines)) == (1, "", 1), result.stderr
    return lines[0]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_one_file_is_fetched_and_after_that_the_hub_is_left_alone(hub, model, cache):
    commit = hub.push({"t-Q2_K.gguf": b"", "t-Q4_K_M.gguf": model, "mmproj-Q4_0.gguf": b""})
    assert cached(REPO) is None
    path = pulled(REPO)
    # Later releases must find what this one stored.
    assert path == cache / "models/v1/hub/acme/tiny/main/Q4_K_M/t-Q4_K_M.gguf"
    assert files_of(path.parent) == {path.name: model, "origin": f"{REPO}@{commit}\n".encode()}
    assert hub.downloads() == ["t-Q4_K_M.gguf"]

    hub.requests.clear()
    again = puller.run(REPO)
    assert (again.stdout, again.stderr, hub.requests) == (f"{path}\n", "", [])
    assert cached(f"{REPO}:q4_k_m") == path
    assert cached(f"{REPO}:Q4_0") is None


def test_a_revision_is_pinned_and_a_branch_moves_only_when_its_entry_is_deleted(hub, model):
    old = hub.push({"old-Q4_0.gguf": model})
    first = pulled(REPO)
    hub.push({"new-Q4_0.gguf": model})
    assert cached(REPO) == first
    assert pulled(f"{REPO}@{old}").name == "old-Q4_0.gguf"
    shutil.rmtree(first.parent)
    assert pulled(REPO).name == "new-Q4_0.gguf"
    assert 'no revision "refs/pr/9"' in error(f"{REPO}@refs/pr/9")


def test_a_private_repository_needs_hf_token(hub, model, monkeypatch):
    hub.push({"t-Q4_0.gguf": model})
    hub.token = "hf_made_up"
    assert "set a valid HF_TOKEN" in error(REPO)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert pulled(REPO).read_bytes() == model


@pytest.mark.parametrize(
    ("failure", "words"),
    [((403, "GatedRepo"), "is gated. Accept its terms"), ((403, ""), "denies access")],
)
def test_a_refusal_by_the_hub_says_what_to_do(hub, model, failure, words):
    hub.push({"t-Q4_0.gguf": model})
    hub.file_error = failure
    assert words in error(REPO)


def test_no_network_ends_in_one_line(hub, monkeypatch):
    hub.shutdown()
    hub.server_close()
    assert "Check the network" in error(REPO)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "Unset HF_HUB_OFFLINE" in error(REPO)


def test_a_broken_file_on_the_hub_is_not_cached(hub, model, cache):
    hub.push({"t-Q4_0.gguf": model[:-1000]})
    assert f"{REPO}/t-Q4_0.gguf is truncated" in error(REPO)
    assert not list(cache.rglob("*.gguf"))


def test_a_killed_download_of_a_split_model_keeps_its_whole_shards(hub, split_gguf, cache):
    first, second = (f"F16/{name}" for name in split_gguf)
    hub.push({f"F16/{name}": data for name, data in split_gguf.items()})
    hub.stall_on = second
    with puller.start(f"{REPO}:f16") as process:
        assert hub.stalled.wait(60)
        process.kill()
    assert cached(f"{REPO}:f16") is None

    hub.resume.set()
    path = pulled(f"{REPO}:f16")
    assert {shard.name: shard.read_bytes() for shard in shards(path)} == split_gguf
    assert hub.downloads() == [first, second, second]
    assert not list(cache.rglob("*.incomplete"))


def test_a_disk_that_fills_during_a_download_is_named_and_the_next_pull_recovers(hub, model):
    hub.push({"t-Q4_0.gguf": model})
    assert "cannot write to the model cache" in error(REPO, max_file_bytes=len(model) // 2)
    assert cached(REPO) is None
    assert pulled(REPO).read_bytes() == model


def test_two_pulls_at_once_download_once(hub, model):
    hub.push({"t-Q4_0.gguf": model})
    hub.stall_on = "t-Q4_0.gguf"
    first = puller.start(REPO)
    assert hub.stalled.wait(60)
    second = puller.start(REPO)
    waiting = second.stderr.readline()
    hub.resume.set()
    assert first.communicate()[0] == second.communicate()[0] == f"{cached(REPO)}\n"
    assert waiting.startswith("Waiting for another pull")
    assert hub.downloads() == ["t-Q4_0.gguf"]


def test_a_checkpoint_is_converted_and_only_the_result_is_kept(hub, tmp_path, tokenizer, cache):
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, files=2)
    hub.push(files_of(folder) | {"consolidated.safetensors": b"the same weights again"})
    assert pulled(f"{REPO}:Q8_0").read_bytes() == pulled(f"{folder}:Q8_0").read_bytes()
    assert sorted(hub.downloads()) == sorted(files_of(folder))
    assert not list(cache.rglob("*.safetensors"))


def test_an_unsupported_architecture_is_refused_before_its_weights_are_fetched(hub, folder):
    tiny.write_json(folder / "config.json", {"architectures": ["GemmaForCausalLM"]})
    hub.push(files_of(folder))
    assert "Use a GGUF repository" in error(REPO)
    assert "model.safetensors" not in hub.downloads()


def test_a_draft_that_an_earlier_release_cached_is_replaced_by_the_model(hub, model, cache):
    main = cache / "models/v1/hub/acme/tiny/main"
    (main / "Q8_0").mkdir(parents=True)
    (main / "Q8_0/eagle3-t-Q8_0.gguf").write_bytes(model)
    (main / "_default").symlink_to("Q8_0")
    hub.push({"eagle3-t-Q8_0.gguf": model, "t-mxfp4.gguf": model})
    assert pulled(REPO) == main / "MXFP4/t-mxfp4.gguf"


def download_with_hugging_face(**options):
    program = f"import huggingface_hub as h; h.snapshot_download({REPO!r}, **{options!r})"
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_without_a_network_a_gguf_file_is_taken_from_hugging_faces_cache(hub, model, tmp_path):
    commit = hub.push({"t-Q4_0.gguf": b"never downloaded", "t-Q8_0.gguf": model})
    download_with_hugging_face(allow_patterns="*Q8_0*")
    hub.shutdown()
    hub.server_close()
    assert "Hugging Face's cache is not available as Q4_0" in error(f"{REPO}:Q4_0")
    path = pulled(REPO)
    shutil.rmtree(tmp_path / "hf")
    assert files_of(path.parent) == {"t-Q8_0.gguf": model, "origin": f"{REPO}@{commit}\n".encode()}


def test_a_checkpoint_in_hugging_faces_cache_is_converted_only_whole(hub, folder, monkeypatch):
    template = "additional_chat_templates/tool_use.jinja"
    hub.push(files_of(folder) | {template: b"tools"})
    download_with_hugging_face(ignore_patterns="*.jinja")
    hub.requests.clear()
    online = pulled(f"{REPO}:F16")
    assert hub.downloads() == [template]
    assert gguf.GGUFReader(online).fields["tokenizer.chat_template.tool_use"].contents() == "tools"
    expected = online.read_bytes()
    shutil.rmtree(online.parent)

    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        assert f"cache lacks {template}" in error(f"{REPO}:F16")
    download_with_hugging_face()
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pulled(f"{REPO}:F16").read_bytes() == expected
    assert hub.requests == []
