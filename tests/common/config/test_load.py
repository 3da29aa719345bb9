import pytest

from warmlane_common.config import keys
from warmlane_common.config.load import ConfigSource
from warmlane_common.errors import UserError

MODEL = '[models.chat]\nsource = "org/repo"\n'
KEYS = MODEL + "[tenants.web]\napi_keys = "
TENANT = MODEL + '[tenants.web]\napi_keys = ["s3cret"]\n'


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
        ('listen =\u00a0"a:1"', "There is a NO-BREAK SPACE there"),
        ('[models.smol-1.7b]\nsource = "x"', 'needs quotes, as in [models."smol-1.7b"]'),
        ('[models.chat]\nsource = ""', "models.chat.source is empty"),
        ("a = " + "[" * 5000, "nested too deeply"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
        ("#" * 2**21, "larger than the limit of 1 MiB"),
        ("[model.chat]", "model is not a setting. Did you mean models?"),
        ("[models.chat]", "models.chat: source is required, or else base and adapter"),
        ('[models]\nchat = "org/repo"', "models.chat should be a table"),
        ('[models."a b"]\nsource = "x"', "models.a b: a name is"),
        (MODEL + "sampling = {temprature = 1}", "Did you mean temperature?"),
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
        ('listen = "0.0.0.0:1"\n' + MODEL, "or set allow_anonymous"),
        ('router_memory = "1KB"\n' + MODEL, "leaves no worker"),
        (MODEL + "[tenants.web]", "tenants.web.api_keys is required"),
        (MODEL + '[tenants.web]\napi_key = "s3cret"', "Did you mean api_keys?"),
        (MODEL + '[tenants.web]\napi_keys = "s3cret"', "api_keys should be a list of strings"),
        (MODEL + '[tenants.web]\napi_keys = [["s3cret"]]', "api_keys should be a list of strings"),
        (MODEL + '[tenants.web]\napi_keys = ["my s3cret"]', "with no spaces"),
        (MODEL + '[tenants.web]\napi_keys = [""]', "1 to 512"),
        (MODEL + '[tenants.web]\napi_keys = ["sha256:s3cret"]', "64 hex digits"),
        (MODEL + '[tenants.web]\napi_keys = ["env:NOT_SET"]', '"NOT_SET" holds no key'),
        (MODEL + '[tenants.web]\napi_keys = ["file:absent"]', "absent: No such file"),
        (TENANT + '[tenants.b]\napi_keys = ["s3cret"]', "and tenants.b.api_keys share a key"),
        ('admin_keys = ["s3cret"]\n' + TENANT, "admin_keys and tenants.web.api_keys share"),
        (TENANT + 'system_prompt_file = "absent.txt"', "absent.txt"),
        (TENANT + 'system_prompt_file = "a"\nsystem_prompt = "b"', "are both set. Keep one"),
        (KEYS + '[{key = "s3cret"}]', "api_keys: entry 1 needs a name"),
        (KEYS + '[{name = "a", key = "s3cret", expires = "soon"}]', "expires that is not a day"),
        (KEYS + '[{name = "a", key = "s3cret", expiry = 1}]', "only name, key and expires"),
        (KEYS + '[{name = "a", key = "s3cret"}, {name = "a", key = "b"}]', 'are called "a"'),
        (KEYS + '[{name = "a", key = "s3cret"}, {name = "b", key = "s3cret"}]', "the same key"),
        (MODEL + '[usage]\ndatabase = "mysql://a:s3cret@b"', "usage.database should be a post"),
        (MODEL + '[usage]\ntime_zone = "../Berlin"', "should be a time zone"),
        (TENANT + 'tokens_per_day = 1\n[usage]\ndatabase = "off"', "day needs the ledger"),
        (MODEL + '[models.b]\nadapter = "x"', "base and adapter go together"),
        (MODEL + '[models.b]\nbase = "b"\nadapter = "x"', "is not a model with a source"),
        (MODEL + '[models.b]\nbase = "a"\nadapter = "x"\nengines = 2', "so it has no engines"),
        ('cors_origins = ["https://a.example/"]\n' + MODEL, "should be as a browser sends it"),
        (TENANT + "max_thread = 2", "Did you mean max_threads?"),
        (TENANT + "threads = 4\nmax_threads = 2", "threads (4) must not be above max_threads"),
        (TENANT + 'priority = "low"', "should be 'interactive' or 'batch'"),
        (TENANT + 'models = ["chta"]', '"chta" is not a model. Did you mean chat?'),
        (TENANT + 'default_model = "x"', "is not one of its models. There are: chat."),
        (TENANT + '[models.b]\nsource = "x"\ndedicated_to = "wbe"', "Did you mean web?"),
        (
            TENANT + 'models = ["b"]\n[tenants.bank]\napi_keys = []\n'
            '[models.b]\nsource = "x"\ndedicated_to = "bank"',
            '"b" is dedicated to "bank"',
        ),
        (
            TENANT + '[models.b]\nsource = "x"\ndedicated_to = "web"\n'
            "[aliases.x]\ntargets = {chat = 1, b = 0}",
            'aliases.x mixes a model that is dedicated to "web"',
        ),
        (MODEL + "[aliases.chat]\ntargets = {chat = 1}", "has the name of a model"),
        (MODEL + "[aliases.x]\ntargets = {chat = 0}", "needs a weight above 0"),
        (MODEL + "[aliases.x]\ntargets = {x = 1}", '"x" is not a model'),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_config_names_its_fault_in_one_line(tmp_path, content, message):
    with pytest.raises(UserError) as error:
        load(tmp_path, content)
    assert message in str(error.value)
    assert "warmlane.toml" in str(error.value) and "\n" not in str(error.value)
    assert "s3cret" not in str(error.value)


def test_every_form_of_a_key_gives_its_digest(tmp_path, monkeypatch):
    monkeypatch.setenv("WEB_KEY", "c\n")
    (tmp_path / "keys").write_bytes("# rotated\r\n d \r\n\r\ne\r\n".encode("utf-8-sig"))
    forms = ["a", keys.digest("b").upper(), "env:WEB_KEY", "file:keys"]
    config = load(tmp_path, f"{MODEL}[tenants.web]\napi_keys = {forms}")
    assert list(config.tenants["web"].api_keys) == [keys.digest(key) for key in "abcde"]


@pytest.mark.parametrize(
    "content",
    [
        'listen = "localhost:1"\n' + MODEL,
        'listen = "[::1]:1"\n' + MODEL,
        'listen = "0.0.0.0:1"\n' + TENANT,
        'listen = "0.0.0.0:1"\nallow_anonymous = true\n' + MODEL,
    ],
)
def test_beyond_loopback_takes_tenants_or_explicit_consent(tmp_path, content):
    assert load(tmp_path, content).workers == 1024
