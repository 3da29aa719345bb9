import openai
import pytest

from tests.processes import Stack, free_address

CONFIG = """
cors_origins = ["https://app.example.com"]

[models.chat]
{chat}max_input_length = 512

[models.vectors]
source = "sentence-transformers/all-MiniLM-L6-v2"

[models.ranker]
source = "cross-encoder/ms-marco-MiniLM-L6-v2"

[aliases.talk]
targets = {{chat = 1}}

[aliases."hf.co/smol:135m"]
targets = {{chat = 1}}

[tenants.migrant]
api_keys = ["migrant-key"]
max_new_tokens = 40
clamp_max_new_tokens = true
system_prompt_file = "rules.txt"
prepend_system_prompt = true

[tenants.team]
api_keys = ["team-key"]

[tenants.narrow]
api_keys = ["narrow-key"]
models = ["chat"]
max_streams = 2

[tenants.slow]
api_keys = ["slow-key"]
requests_per_minute = 1

[tenants.talker]
api_keys = ["talker-key"]
default_model = "talk"
"""


@pytest.fixture(scope="session")
def served(tmp_path_factory, model_table):
    """A stack with tenants and a gateway, which is at `http`. test_up.py ends it."""
    address, config = free_address(), CONFIG.format(chat=model_table)
    folder = tmp_path_factory.mktemp("http")
    (folder / "rules.txt").write_text("Be brief.\n", encoding="utf-8-sig", newline="\r\n")
    with Stack(folder, "--http", address, config=config) as stack:
        stack.http = address
        yield stack


@pytest.fixture
def connect(served):
    def connect(key="team-key"):
        return openai.OpenAI(base_url=f"http://{served.http}/v1", api_key=key, max_retries=0)

    return connect
