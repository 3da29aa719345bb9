import contextlib
import errno
import resource
import signal
import sqlite3
import time

import pytest

from tests.warmer.configs import config_of
from warmlane.internal.v1.warming_pb2 import Piece
from warmlane.v1.inference_pb2 import GenerateRequest
from warmlane_common.errors import UserError
from warmlane_warmer.storage import snapshot_file
from warmlane_warmer.storage.prefixes import Key, Use
from warmlane_warmer.storage.retention import Snapshot
from warmlane_warmer.storage.snapshot_file import DamagedError, UnfinishedFile
from warmlane_warmer.storage.store import Store, erase_offline

NOW = time.time()
CONFIG = config_of(web="disk", bot="disk")
TOKENS = list(range(40))
PIECES = [Piece(start=0, end=30, state=b"first" * 9), Piece(start=30, end=40, state=b"second" * 9)]


def use(tenant, text):
    return Use(Key(tenant, "chat", GenerateRequest(prompt=text).SerializeToString()), 40, 3, NOW)


WEB, BOT = use("web", "the secret of web " * 500), use("bot", "the secret of bot")


@contextlib.contextmanager
def opened(state_dir, *uses):
    with contextlib.closing(Store(state_dir)) as store:
        store.update(CONFIG, NOW, uses)
        yield store


def begin(store, key):
    unfinished = UnfinishedFile(store.folder.unfinished_path())
    unfinished.begin(TOKENS)
    for piece in PIECES:
        unfinished.add(piece)
    return unfinished, Snapshot(
        store.prefixes[key].id, "l", snapshot_file.tokens_tag(TOKENS), 0, NOW
    )


def save(store, key):
    unfinished, snapshot = begin(store, key)
    with contextlib.closing(unfinished):
        assert store.commit(unfinished, snapshot)
    return store.folder.path_of(snapshot)


def read(path):
    return list(snapshot_file.read(path, "web", snapshot_file.tokens_tag(TOKENS)))


def on_disk(state_dir):
    return b"".join(path.read_bytes() for path in state_dir.rglob("*") if path.is_file())


@contextlib.contextmanager
def no_file_may_pass(size_bytes):
    """The nearest to a full disk that needs no privileges."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_what_was_learned_comes_back_and_is_its_owners_alone(tmp_path):
    with opened(tmp_path, WEB, BOT) as first:
        path = save(first, WEB.key)
        first.update(CONFIG, NOW, [BOT._replace(heat=9)])
    with opened(tmp_path) as second:
        assert list(second.prefixes.values()) == list(first.prefixes.values())
        assert [second.folder.path_of(snapshot) for snapshot in second.snapshots] == [path]
    assert [(list(r.token_ids), r.piece) for r in read(path)] == [(TOKENS, p) for p in PIECES]
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_no_piece_of_a_truncated_or_foreign_snapshot_is_read(tmp_path):
    with opened(tmp_path, WEB) as store:
        path = save(store, WEB.key)
    whole = path.read_bytes()
    newer = whole[:8] + b"\2" + whole[9:]
    other_tokens = whole[:24] + b"\7" + whole[25:]
    for data in [whole + b"\0", newer, other_tokens, *(whole[:n] for n in range(len(whole)))]:
        path.write_bytes(data)
        with pytest.raises(DamagedError):
            next(snapshot_file.read(path, "web", snapshot_file.tokens_tag(TOKENS)))


def test_any_flipped_byte_is_found_or_reaches_the_engine_as_a_changed_piece(tmp_path):
    with opened(tmp_path, WEB) as store:
        path = save(store, WEB.key)
    whole, sound = path.read_bytes(), read(path)
    for index, byte in enumerate(whole):
        path.write_bytes(whole[:index] + bytes([byte ^ 0xFF]) + whole[index + 1 :])
        with contextlib.suppress(DamagedError):
            assert read(path) != sound


def test_an_unfinished_file_that_a_killed_warmer_left_is_swept(tmp_path):
    with opened(tmp_path, WEB) as store:
        unfinished, _ = begin(store, WEB.key)
    with contextlib.closing(unfinished), opened(tmp_path) as store:
        assert not store.snapshots and not list(tmp_path.rglob("*.unfinished"))


@pytest.mark.usefixtures("capsys")  # Or the log would go to a file, which has the limit too.
def test_a_full_disk_leaves_no_half_of_anything(tmp_path):
    with opened(tmp_path, BOT) as store:
        unfinished, snapshot = begin(store, BOT.key)
        with no_file_may_pass(100):
            with contextlib.closing(unfinished), pytest.raises(OSError) as error:
                store.commit(unfinished, snapshot)
            store.update(CONFIG, NOW, [WEB])
        assert error.value.errno == errno.EFBIG
        assert "cannot use" in store.problem and store.prefixes.keys() == {WEB.key, BOT.key}
        assert not list((tmp_path / "warmer/snapshots").iterdir())
    with opened(tmp_path) as store:
        assert list(store.prefixes) == [BOT.key] and not store.problem


def test_erasing_removes_the_bytes_of_one_tenant(tmp_path):
    many = [
        use(tenant, f"secret of {tenant} {n} " * n)
        for n in range(1, 30)
        for tenant in ("web", "bot")
    ]
    with opened(tmp_path, *many, WEB, BOT) as store:
        web, bot = save(store, WEB.key), save(store, BOT.key)
    assert b"secret of web" in on_disk(tmp_path)
    assert erase_offline(tmp_path, "web") == 30
    assert b"web" not in on_disk(tmp_path) and b"secret of bot" in on_disk(tmp_path)
    assert not web.exists() and bot.exists()


def test_a_save_in_flight_does_not_bring_an_erased_tenant_back(tmp_path):
    with opened(tmp_path, WEB) as store:
        unfinished, snapshot = begin(store, WEB.key)
        assert store.erase("web") == 1
        with contextlib.closing(unfinished):
            assert not store.commit(unfinished, snapshot)
    assert not list((tmp_path / "warmer/snapshots").iterdir())


def test_erasing_offline_creates_nothing_and_leaves_a_running_warmer_alone(tmp_path):
    assert erase_offline(tmp_path / "unused", "web") == 0 and not list(tmp_path.iterdir())
    with opened(tmp_path, WEB), pytest.raises(UserError, match="another warmer"):
        erase_offline(tmp_path, "web")


@pytest.mark.parametrize(
    ("config", "now"),
    [
        (config_of(web="memory"), NOW),
        (config_of(web="off"), NOW),
        (config_of(bot="disk"), NOW),
        (CONFIG, NOW + 8 * 86_400),
    ],
    ids=["memory", "off", "removed", "expired"],
)
def test_what_may_no_longer_be_stored_leaves_the_disk(tmp_path, config, now):
    with opened(tmp_path, WEB) as store:
        path = save(store, WEB.key)
        store.update(config, now, [WEB])
        assert b"secret" not in on_disk(tmp_path) and not path.exists()


def test_a_tenant_that_stays_off_the_disk_is_still_learned(tmp_path):
    with opened(tmp_path) as store:
        store.update(config_of(web="memory"), NOW, [WEB])
        assert list(store.prefixes) == [WEB.key] and b"secret" not in on_disk(tmp_path)


@pytest.mark.parametrize("damage", ["header", "truncated", "row"])
def test_a_corrupt_database_is_set_aside_until_a_tenant_is_erased(tmp_path, damage):
    with opened(tmp_path, WEB):
        path = tmp_path / "warmer/prefixes.db"
    data = path.read_bytes()
    if damage == "row":
        with contextlib.closing(sqlite3.connect(path)) as sql, sql:
            sql.execute("UPDATE prefixes SET heat = 'hot'")
    else:
        path.write_bytes(b"garbage" + data[7:] if damage == "header" else data[:-5000])
    data = path.read_bytes()
    with opened(tmp_path, BOT) as store:
        assert list(store.prefixes) == [BOT.key] and save(store, BOT.key).exists()
        assert "prefixes.db.corrupt" in store.problem
        assert store.folder.corrupt_database.read_bytes() == data
        store.erase("web")
        assert b"secret of web" not in on_disk(tmp_path)


def test_a_newer_database_is_left_as_it_is(tmp_path):
    with opened(tmp_path, WEB) as store:
        snapshot, path = save(store, WEB.key), tmp_path / "warmer/prefixes.db"
    with contextlib.closing(sqlite3.connect(path)) as sql:
        sql.execute("PRAGMA user_version = 2")
    data = path.read_bytes()
    with opened(tmp_path, BOT) as store:
        assert "has format 2" in store.problem and list(store.prefixes) == [BOT.key]
        with pytest.raises(UserError, match="has format 2"):
            store.erase("web")
    assert path.read_bytes() == data and snapshot.exists()


def test_a_folder_that_cannot_be_made_costs_only_the_disk(tmp_path):
    (tmp_path / "warmer").write_text("in the way")
    with opened(tmp_path, WEB) as store:
        assert "cannot use" in store.problem and list(store.prefixes) == [WEB.key]
