import hashlib
import os
import shutil

from warmlane_engine.loading import load_costs
from warmlane_engine.models import facts
from warmlane_engine.scheduling.costs import CostModel, Terms
from warmlane_engine.scheduling.profile import Profile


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
    for file in (cache / "facts/v2").iterdir():
        file.write_text("{")
    assert (facts.measured(str(tiny_gguf)), facts.digest_of(tiny_gguf)) == known


def test_an_engine_starts_from_the_last_costs_that_it_had_under_the_same_conditions(
    tiny_gguf, cache
):
    first = CostModel(Terms(*range(1, 8)), Profile(free_tokens=3, whole_tiles=True))
    second = CostModel(Terms(*range(2, 9)), Profile())
    load_costs(tiny_gguf, lambda _: first, 2, "f16")
    kept = load_costs(tiny_gguf, lambda earlier: earlier, 2, "f16")
    assert (kept.seconds, kept.profile) == (first.seconds, first.profile)
    assert load_costs(tiny_gguf, lambda earlier: earlier or second, 4, "f16") is second
    load_costs(tiny_gguf, lambda _: second, 2, "f16")
    assert load_costs(tiny_gguf, lambda earlier: earlier, 2, "f16").seconds == second.seconds
