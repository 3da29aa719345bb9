import pytest

from tests.processes import Stack
from warmlane.client import Client


@pytest.fixture(scope="session")
def model_table(model_path):
    """A config's model, with a KV cache that is quick to allocate."""
    return f'source = "{model_path}"\nmax_batch_total_tokens = 4096\n'


@pytest.fixture(scope="session")
def stack(tmp_path_factory, model_table):
    """One stack for every test that leaves it as it was."""
    config = f"[models.chat]\n{model_table}max_input_length = 1024\nmax_total_tokens = 2048\n"
    config += "max_waiting_tokens = 0\n"  # So that a slow machine holds no stream back.
    # A proxy that would refuse every connection, if our services made any through it.
    env = {"http_proxy": "http://127.0.0.1:1", "grpc_proxy": "http://127.0.0.1:1"}
    with Stack(tmp_path_factory.mktemp("stack"), config=config, env=env) as stack:
        yield stack


@pytest.fixture
def client(stack):
    with Client(stack.address) as client:
        yield client
