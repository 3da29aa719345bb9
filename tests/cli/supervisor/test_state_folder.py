import socket

import pytest

from warmlane_cli.commands.connection import locate, route
from warmlane_cli.supervisor.state_folder import (
    claim,
    read_admin_key,
    record_address,
    running_address,
)
from warmlane_common.errors import UserError


def test_the_admin_key_is_made_once_and_is_its_owners_alone(tmp_path):
    assert read_admin_key(tmp_path) is None
    with claim(tmp_path) as sockets:
        key = read_admin_key(tmp_path)
        assert sockets.stat().st_mode & 0o777 == 0o700
    assert len(key) >= 32
    assert (tmp_path / "admin.key").stat().st_mode & 0o777 == 0o600
    with claim(tmp_path), claim(tmp_path / "other"):
        assert read_admin_key(tmp_path) == key != read_admin_key(tmp_path / "other")


def test_an_admin_key_from_an_editor_is_kept(tmp_path):
    (tmp_path / "admin.key").write_bytes(b"\xef\xbb\xbfchosen-by-the-operator\r\n\r\n")
    with claim(tmp_path):
        assert read_admin_key(tmp_path) == "chosen-by-the-operator"


def test_a_folder_leads_to_its_own_running_stack_or_to_none(tmp_path):
    assert locate(None, tmp_path / "missing") == (None, tmp_path / "missing")
    with claim(tmp_path):
        record_address(tmp_path, "127.0.0.1:7")
        assert locate(None, tmp_path) == ("127.0.0.1:7", tmp_path)
        assert locate("127.0.0.1:8", tmp_path) == ("127.0.0.1:8", tmp_path)
    assert locate(None, tmp_path) == (None, tmp_path)
    with claim(tmp_path):  # The next stack does not listen yet.
        assert locate(None, tmp_path) == (None, tmp_path)


def test_a_recorded_socket_is_found_from_any_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with claim(tmp_path):
        record_address(tmp_path, "unix:router.sock")
        assert running_address(tmp_path) == f"unix:{tmp_path}/router.sock"


@pytest.mark.parametrize("name", ["short", "too-long-for-a-socket" * 6])
def test_only_the_stack_of_a_folder_is_called_on_its_socket(tmp_path, name):
    folder = tmp_path / name
    with claim(folder) as sockets, socket.socket(socket.AF_UNIX) as router:
        router.bind(str(sockets / "router.sock"))
        record_address(folder, "127.0.0.1:7")
        assert route("127.0.0.1:7", folder, False, None).address == f"unix:{sockets}/router.sock"
        assert route("127.0.0.1:8", folder, False, None).address == "127.0.0.1:8"
    assert not sockets.exists() and not (folder / "sockets").is_symlink()


@pytest.mark.parametrize("content", [b"a\0\0\0b", b"\xff\xfe\xfd", "é".encode(), b"two\nlines"])
def test_a_damaged_admin_key_is_named(tmp_path, content):
    (tmp_path / "admin.key").write_bytes(content)
    with pytest.raises(UserError, match=r"admin\.key is damaged"), claim(tmp_path):
        pass
