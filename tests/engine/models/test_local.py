"""Files and folders as sources, and the cache that their conversions go to."""

import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.engine.models import puller, tiny
from tests.engine.models.puller import refusal
from warmlane_engine.models.cache import root
from warmlane_engine.models.pull import cached, pull


def test_a_gguf_file_or_its_folder_is_used_in_place(tiny_gguf, monkeypatch, cache):
    monkeypatch.chdir(tiny_gguf.parent)
    assert pull(tiny_gguf.name) == cached(tiny_gguf.name) == pull(".:f16") == tiny_gguf
    assert not cache.exists()


@pytest.mark.parametrize("function", [pull, cached])
def test_a_missing_truncated_or_foreign_file_ends_in_one_line(tmp_path, tiny_gguf, function):
    path = tmp_path / "model.gguf"
    assert "No such file" in refusal(path, function)
    path.write_text("<html>")
    assert "not a GGUF file" in refusal(path, function)
    for kept_bytes in (1000, -1000):
        path.write_bytes(tiny_gguf.read_bytes()[:kept_bytes])
        assert "truncated" in refusal(path, function)


@pytest.mark.parametrize("source", ["", "llama", "/no/such", "../x", "a/b@..", "a\nb", "x" * 5000])
def test_a_source_that_means_nothing_is_told_the_forms(source):
    assert "ORG/REPO[@REVISION][:QUANT]" in refusal(source, cached)


def test_a_split_model_needs_every_shard_whole(tmp_path, split_gguf):
    first, second = (tmp_path / name for name in split_gguf)
    first.write_bytes(split_gguf[first.name])
    assert f"{second} is missing" in refusal(first)
    second.write_bytes(split_gguf[second.name][:-1000])
    assert "truncated" in refusal(first)
    second.write_bytes(split_gguf[second.name])
    assert pull(str(second)) == first


def test_a_folder_is_converted_once_and_again_when_it_changes(folder, tokenizer, capfd):
    assert cached(str(folder)) is None
    first = pull(str(folder))
    assert capfd.readouterr() == ("", "Converting to GGUF\nQuantizing to Q4_0\n")
    assert pull(f"{folder}:q4_0") == cached(str(folder)) == first
    assert capfd.readouterr() == ("", "")

    contents = first.read_bytes()
    weights = {name: -array for name, array in tiny.random_weights(tiny.CONFIG).items()}
    tiny.write_safetensors(folder / "model.safetensors", weights)
    assert cached(str(folder)) is None
    assert pull(str(folder)).read_bytes() != contents
    assert not first.exists()


def test_a_cached_model_needs_none_of_the_heavy_libraries(folder):
    pull(str(folder))
    program = (
        f"import sys; from warmlane_engine.models.pull import pull; pull({str(folder)!r}); "
        "print(*{'huggingface_hub', 'gguf', 'tokenizers', 'rich'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"


def test_a_damaged_cache_entry_says_how_to_replace_it(folder):
    path = pull(str(folder))
    os.truncate(path, 1000)
    assert refusal(folder).endswith(f"delete {path.parent}.")
    path.unlink()
    assert pull(str(folder)) == path


def test_a_killed_conversion_leaves_no_model_and_the_next_recovers(tmp_path, tokenizer, cache):
    sizes = {"hidden_size": 512, "intermediate_size": 4096}
    source = f"{tiny.write_checkpoint(tmp_path / 'tiny', tokenizer, **sizes)}:Q4_K_M"
    with puller.start(source) as process:
        next(line for line in process.stderr if line.startswith("Quantizing"))
        process.kill()
    assert list(cache.rglob("*.gguf"))
    assert cached(source) is None
    assert [pull(source)] == list(cache.rglob("*.gguf"))


def test_a_full_disk_ends_in_one_line_and_frees_what_was_written(folder, cache):
    result = puller.run(folder, max_file_bytes=200_000)
    assert result.stderr.splitlines()[-1].startswith("error: cannot write to the model cache")
    assert not list(cache.rglob("*.gguf"))
    assert pull(str(folder)).is_file()


def test_a_cache_that_cannot_be_made_names_the_variable(folder, cache):
    cache.write_text("a file")
    assert "set WARMLANE_CACHE" in refusal(folder)


def test_a_terminal_gets_bars(folder, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    shown = b""
    with puller.start(folder, stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError):  # Linux reports the end of a terminal's output as an error.
            while data := os.read(screen, 4096):
                shown += data
        assert process.stdout.read() == f"{cached(str(folder))}\n"
    os.close(screen)
    assert "Quantizing to Q4_0" in shown.decode()
    assert "━" in shown.decode()


def test_the_cache_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert root() == tmp_path / "cache/models/v1"
    monkeypatch.delenv("WARMLANE_CACHE")
    assert root() == tmp_path / "xdg/warmlane/models/v1"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert root() == tmp_path / ".cache/warmlane/models/v1"


def test_a_model_larger_than_the_free_space_is_refused_before_it_is_written(folder, monkeypatch):
    usage = shutil.disk_usage(folder)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "MiB free. Free some space" in refusal(folder)
