"""Frameworks on their default settings. They are large, so `make test-clients` runs these apart."""

import os

import pytest

from tests.processes import Stack, free_address

# The server keeps the small model's answers short and repeatable, so that no client has to.
CONFIG = """
[models.chat]
source = "{model}"
max_batch_total_tokens = 4096
sampling = {{ temperature = 0 }}

[models.vectors]
source = "sentence-transformers/all-MiniLM-L6-v2"
truncate = true

[models.ranker]
source = "cross-encoder/ms-marco-MiniLM-L6-v2"

[aliases.text-embedding-ada-002]
targets = {{ vectors = 1 }}

[tenants.team]
api_keys = ["team-key"]
max_new_tokens = 60
clamp_max_new_tokens = true

[tenants.short]
api_keys = ["short-key"]
max_input_length = 40
"""

# These would call their makers' servers.
os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


@pytest.fixture(scope="session", autouse=True)
def url(tmp_path_factory, model_path):
    address, config = free_address(), CONFIG.format(model=model_path)
    with (
        Stack(tmp_path_factory.mktemp("clients"), "--http", address, config=config),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OPENAI_BASE_URL", f"http://{address}/v1")
        patch.setenv("OPENAI_API_KEY", "team-key")
        yield f"http://{address}"
