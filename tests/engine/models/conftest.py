import copy
import threading

import gguf
import pytest

from tests.engine.models import tiny
from tests.engine.models.stand_in_hub import Hub
from warmlane_engine.models.pull import pull


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMLANE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def shared_tokenizer(checkpoint):
    return tiny.shortened_tokenizer(checkpoint)


@pytest.fixture
def tokenizer(shared_tokenizer):
    return copy.deepcopy(shared_tokenizer)


@pytest.fixture
def folder(tmp_path, tokenizer):
    """A tiny checkpoint, for the test to change."""
    return tiny.write_checkpoint(tmp_path / "tiny", tokenizer)


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory, shared_tokenizer):
    home = tmp_path_factory.mktemp("gguf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARMLANE_CACHE", str(home))
        return pull(f"{tiny.write_checkpoint(home / 'tiny', shared_tokenizer)}:F16")


@pytest.fixture(scope="session")
def split_gguf(tmp_path_factory, tiny_gguf):
    """The same model in two files: their names and contents."""
    home = tmp_path_factory.mktemp("split")
    reader = gguf.GGUFReader(tiny_gguf)
    writer = gguf.GGUFWriter(home / "tiny-F16.gguf", "llama", split_max_tensors=12)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {path.name: path.read_bytes() for path in sorted(home.iterdir())}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in hub, which every process that the test starts will use."""
    with Hub() as server:
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.resume.set()
        server.shutdown()
