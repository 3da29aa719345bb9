import json
import os
from xml.etree import ElementTree

import pytest

from tests.processes import Stack, free_address, warmlane

KEY = "a-key-for-the-benchmark"


@pytest.fixture(scope="module")
def bench(tmp_path_factory, model_table):
    config = f'[models.chat]\n{model_table}[tenants.a]\napi_keys = ["{KEY}"]\nmax_streams = 2\n'
    with Stack(tmp_path_factory.mktemp("bench"), config=config) as stack:

        def bench(*arguments, key=KEY):
            env = os.environ | {"WARMLANE_API_KEY": key}
            return warmlane("bench", "--address", stack.address, *arguments, env=env)

        yield bench


def test_a_sweep_finds_the_tenants_limit_and_draws_it(bench, tmp_path):
    load = "--users=1,2,8", "--requests=2", "--prompt-words=4", "--max-new-tokens=4", "--slo=0.01"
    result = bench(*load, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg")
    assert result.stdout.endswith("sweep: most users at 0.01 tokens/s each: 2\n"), result.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["format_version"] == 1
    one, _, eight = report["trials"]
    assert (one["finished"], one["generated_tokens"], one["refused"]) == (2, 8, 0)
    assert eight["errors"] == {"RESOURCE_EXHAUSTED STREAM_LIMIT": 8 - eight["finished"]}
    assert len(ElementTree.parse(tmp_path / "out.svg").findall(".//{*}circle")) == 6


def test_a_system_prompt_is_cached_within_a_run_but_not_from_the_run_before(bench, tmp_path):
    system = {"role": "system", "content": "You answer questions about billing. " * 20}
    line = {"messages": [system, {"role": "user", "content": "Why?"}], "max_new_tokens": 1}
    (tmp_path / "prompts.jsonl").write_text(json.dumps(line))

    def hit_rate(*load):
        result = bench("--prompts", tmp_path / "prompts.jsonl", "--json=-", *load)
        return json.loads(result.stdout)["trials"][0]["cache_hit_rate"]

    assert hit_rate("--users=1", "--requests=4") > 0.6
    assert hit_rate("--rate=5", "--requests=1") < 0.1


def test_a_wrong_key_or_address_is_one_line(bench):
    for result, message in [
        (bench(key="not-the-key"), "error: set WARMLANE_API_KEY"),
        (bench("--address", free_address()), "error: no router answers"),
    ]:
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert result.stderr.startswith(message)
