from warmlane_cli.state_folder import claim, read_admin_key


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
