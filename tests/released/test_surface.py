"""Nothing that has been released is gone. Additions pass."""

import pytest

from tests.released import surface


def missing(kind, offered):
    released = surface.released(kind)
    assert released
    return [name for name in released if name not in offered] + [
        f"{name}: {member}"
        for name in released.keys() & offered.keys()
        for member in released[name]
        if member not in offered[name]
    ]


@pytest.fixture(scope="module")
def addresses(tmp_path_factory, model_path):
    with surface.serving(tmp_path_factory.mktemp("released"), model_path) as addresses:
        yield addresses


def test_every_released_command_keeps_its_flags():
    assert missing("commands", surface.commands()) == []


def test_every_released_config_key_is_still_a_setting():
    assert missing("config", surface.config()) == []


def test_the_client_keeps_its_names_and_signatures():
    assert missing("client", surface.client()) == []


def test_every_released_log_event_keeps_its_fields():
    assert missing("logs", surface.logs()) == []


def test_every_released_route_is_served(addresses):
    gateway, _ = addresses
    assert missing("routes", surface.routes(gateway)) == []


def test_every_released_metric_keeps_its_type_and_labels(addresses):
    _, metrics = addresses
    assert missing("metrics", surface.metrics(metrics)) == []
