import pytest

from warmlane_common.config_file import ConfigSource
from warmlane_common.errors import UserError

MODEL = '[models.chat]\nsource = "org/repo"\n'


def load(tmp_path, content, **flags):
    path = tmp_path / "warmlane.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return ConfigSource(path, **flags).load()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    text = f'# café\nmemory_budget = "1.5 GiB"\n\n{MODEL}'
    config = load(tmp_path, text.replace("\n", "\r\n").encode(encoding))
    assert config == load(tmp_path, text)
    assert config.memory_budget == 3 * 2**29


def test_relative_sources_start_at_the_config(tmp_path):
    config = load(tmp_path, f'{MODEL}[models.local]\nsource = "weights/a.gguf"')
    assert config.models["local"].source == str(tmp_path / "weights/a.gguf")
    assert config.models["chat"].source == "org/repo"


def test_flags_add_to_the_file(tmp_path):
    text = 'listen = "127.0.0.1:1"\n[models.default]\nmax_total_tokens = 99'
    config = load(tmp_path, text, model="org/other", listen="127.0.0.1:2")
    model = config.models["default"]
    assert (config.listen, model.source, model.max_total_tokens) == ("127.0.0.1:2", "org/other", 99)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no model is named"),
        ("[models", "not valid TOML"),
        ("a = " + "[" * 5000, "nested too deeply"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
        ("#" * 2**21, "larger than the limit of 1 MiB"),
        ("[model.chat]", "model is not a setting. Did you mean models?"),
        ("[models.chat]", "models.chat.source is required"),
        ('[models]\nchat = "org/repo"', "models.chat should be a table"),
        ('[models."a b"]\nsource = "x"', "models.a b: a name is"),
        (MODEL + "max_total_token = 5", "Did you mean max_total_tokens?"),
        (
            MODEL + 'max_total_tokens = "5"',
            'max_total_tokens is "5", but should be a valid integer',
        ),
        (MODEL + "max_input_length = 0", "max_input_length is 0, but should be greater"),
        (
            MODEL + "max_input_length = 9\nmax_total_tokens = 9",
            "(9) must be under max_total_tokens",
        ),
        (MODEL + "max_total_tokens = 9\nmax_batch_total_tokens = 8", "must fit in"),
        ("drain_timeout = 30\n" + MODEL, "drain_timeout is 30, but should be a duration"),
        ('listen = "50051"\n' + MODEL, 'listen is "50051", but should be HOST:PORT'),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_config_names_its_fault_in_one_line(tmp_path, content, message):
    with pytest.raises(UserError) as error:
        load(tmp_path, content)
    assert message in str(error.value)
    assert "warmlane.toml" in str(error.value) and "\n" not in str(error.value)
