import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.fast import FastOnly

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Only tests with no process or model.")


def pytest_configure(config):
    if config.getoption("fast"):
        config.pluginmanager.register(FastOnly(config))


@pytest.fixture(scope="session")
def best_kernels():
    """The kernels that an engine would run on. Tests that switch to others switch back."""
    from warmlane_engine.backend.kernels import library

    library.activate(kernels := library.Kernels(library.instruction_sets()[0]))
    return kernels


@pytest.fixture(scope="session")
def model_path():
    """The test model, converted at the default quantization."""
    from warmlane_engine.models.pull import pull

    return pull(MODEL)


@pytest.fixture(scope="session")
def checkpoint():
    """The folder of the test model's original weights and tokenizer."""
    from huggingface_hub import hf_hub_download

    # By name, since not every mirror can list a commit's files.
    for name in "config", "generation_config", "tokenizer", "tokenizer_config":
        hf_hub_download(MODEL, f"{name}.json")
    return Path(hf_hub_download(MODEL, "model.safetensors")).parent


@pytest.fixture(scope="session")
def postgres():
    from tests.postgres import Postgres

    with Postgres() as server:
        yield server
