"""One process accepts a config, and others follow it."""

import json

import pytest

from warmlane_common.config.following import decision_in, fingerprint
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.watch import decisions
from warmlane_common.errors import UserError

MODEL = '[models.chat]\nsource = "./chat.gguf"\n'
TENANT = '[tenants.web]\napi_keys = ["web-key"]\nmax_threads = 0.5\nmax_runtime = "0.01ms"\n'
EVERY_TABLE = f"""
admin_keys = ["admin-key"]
memory_budget = "2GB"
{MODEL}{TENANT}
[tls]
cert_file = "a.crt"
key_file = "a.key"
[warming]
requests_file = "warm.jsonl"
[aliases.trial]
targets = {{chat = 1}}
"""


def load(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "warmlane.toml").write_text(text)
    return ConfigSource(folder / "warmlane.toml").load()


@pytest.mark.parametrize("text", [MODEL, EVERY_TABLE], ids=["defaults", "every table"])
def test_a_config_survives_json_which_holds_no_key(tmp_path, text):
    config = load(tmp_path, text)
    line = json.dumps({"config": config.model_dump()})
    assert "-key" not in line.replace(str(tmp_path), "")
    restored = decision_in(json.loads(line))
    assert restored == config and fingerprint(restored) == fingerprint(config)


def test_a_fingerprint_ignores_paths_keys_and_limits_but_nothing_that_deletes(tmp_path):
    def of(text, folder="here"):
        return fingerprint(load(tmp_path / folder, text))

    assert of(EVERY_TABLE) == of(EVERY_TABLE.replace("-key", "-other-key"), "elsewhere")
    base = MODEL + TENANT
    assert of(base) == of(base + "max_streams = 3")
    edits = ['cache = "memory"', '[warming]\nretention = "1s"', '[warming]\ndisk_budget = "1B"']
    texts = [base, base.replace(".web", ".app"), MODEL, *(base + edit for edit in edits)]
    assert len(set(map(of, texts))) == len(texts)


@pytest.mark.parametrize(
    ("edit", "message"),
    [(MODEL, "every tenant"), (f'listen = "[::1]:1"\n{MODEL}{TENANT}', "listen cannot change")],
    ids=["no tenants", "listen"],
)
async def test_a_refused_edit_does_not_become_the_config_in_force(tmp_path, edit, message):
    decided = decisions(ConfigSource(tmp_path / "warmlane.toml"), load(tmp_path, MODEL + TENANT))
    for text in edit, edit + "\n":
        load(tmp_path, text)
        refusal = await anext(decided)
        assert isinstance(refusal, UserError) and message in str(refusal)
    accepted = load(tmp_path, MODEL + TENANT + "max_streams = 3")
    assert await anext(decided) == accepted
