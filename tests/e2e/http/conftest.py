import openai
import pytest

from tests.processes import Stack, free_address

CONFIG = """
[models.chat]
{chat}max_input_length = 512

[models.vectors]
source = "sentence-transformers/all-MiniLM-L6-v2"

[aliases.talk]
targets = {{chat = 1}}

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
    with Stack(tmp_path_factory.mktemp("http"), "--http", address, config=config) as stack:
        stack.http = address
        yield stack


@pytest.fixture
def connect(served):
    def connect(key="team-key"):
        return openai.OpenAI(base_url=f"http://{served.http}/v1", api_key=key, max_retries=0)

    return connect
