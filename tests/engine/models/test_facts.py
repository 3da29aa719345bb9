import hashlib
import os
import shutil

from warmlane_engine.models import facts


def test_facts_are_kept_until_the_file_is_written_even_with_its_old_time(tiny_gguf, tmp_path):
    path = shutil.copy(tiny_gguf, tmp_path / "model.gguf")
    assert facts.recall(str(path)) is None
    assert facts.measured(str(path)) == facts.recall(str(path))
    digest, before = facts.digest_of(path), path.stat()
    path.write_bytes(changed := path.read_bytes()[:-1] + b"\x01")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert facts.recall(str(path)) is None
    assert digest != facts.digest_of(path) == f"sha256:{hashlib.sha256(changed).hexdigest()}"


def test_a_damaged_file_of_facts_is_written_again(tiny_gguf, cache):
    known = facts.measured(str(tiny_gguf)), facts.digest_of(tiny_gguf)
    for file in (cache / "facts/v1").iterdir():
        file.write_text("{")
    assert (facts.measured(str(tiny_gguf)), facts.digest_of(tiny_gguf)) == known
