"""An edit that changes `listen` is refused, so the tenant that it removes keeps its snapshots."""

import contextlib

import pytest

from tests.processes import Service, Stack, free_address, patching
from tests.warmer.storage.test_store import WEB, opened, save

QUICK_ROUTER = "import warmlane_router.warming.client as c; c._BATCH_SECONDS = 0.01"
QUICK_WARMER = """import warmlane_warmer.main as m; m._SWEEP_SECONDS = 0.05
import warmlane_warmer.router_configs as r; r._RECENT_SECONDS = 3"""


@pytest.fixture
def snapshot(tmp_path):
    with opened(tmp_path / "state", WEB) as store:
        return save(store, WEB.key)


def config(listen, tenant, model_table='source = "org/repo"\n'):
    return (
        f'listen = "{listen}"\n[models.idle]\n{model_table}'
        f'[warming]\nrequests_file = "warm.jsonl"\n[tenants.{tenant}]\napi_keys = []\n'
    )


def edit(folder, text, warmer):
    """Returns once the warmer has dealt with the edit: it then reads requests_file again."""
    problems = len(warmer.logs("warming problem"))
    (folder / "warm.jsonl").write_text("\n" * problems + "not JSON")
    (folder / "draft").write_text(text)
    (folder / "draft").replace(folder / "warmlane.toml")
    warmer.wait_for(lambda: len(warmer.logs("warming problem")) > problems)


def test_under_up_the_warmer_gets_only_what_up_accepts(tmp_path, snapshot, model_table):
    address = free_address()
    (tmp_path / "warm.jsonl").touch()
    first = config(address, "web", model_table)
    with Stack(tmp_path, config=first, address=address, listen_flag=False) as stack:
        edit(tmp_path, config(free_address(), "other", model_table), stack)
        stack.wait_for(lambda: stack.logs("config refused", service="router"))
        assert snapshot.exists()

        stack.children("warmer")[0].kill()
        stack.wait_for(lambda: len(stack.logs("warming problem")) == 2)
        stack.wait_for(lambda: len(stack.logs("warmer listening")) == 2)
        assert snapshot.exists()

        edit(tmp_path, config(address, "other", model_table), stack)
        stack.wait_for(lambda: not snapshot.exists())


def test_a_separate_warmer_waits_until_every_router_has_accepted(tmp_path, snapshot):
    path, address = tmp_path / "warmlane.toml", free_address()
    path.write_text(config(address, "web"))
    (tmp_path / "warm.jsonl").touch()
    env = patching(tmp_path / "patches", router=QUICK_ROUTER, warmer=QUICK_WARMER)
    flags = f"--config={path}", f"--engine=unix:{tmp_path}/none"
    socket = f"unix:{tmp_path}/w"

    def start(name, command, flag, **options):
        service = Service(tmp_path / name, command, flag, *flags, env=env, **options)
        scope.enter_context(service).wait_for(lambda: service.logs(f"{command} listening"))
        return service

    def start_router(name):
        return start(name, "router", f"--warmer={socket}", listen_flag=False)

    def start_warmer(name):
        return start(name, "warmer", f"--state-dir={tmp_path / 'state'}", address=socket)

    with contextlib.ExitStack() as scope:
        old_router, warmer = start_router("old-router"), start_warmer("first-warmer")
        edit(tmp_path, config(free_address(), "other"), warmer)
        old_router.wait_for(lambda: old_router.logs("config refused"))
        assert snapshot.exists()

        start_router("new-router")  # A router that starts with the file accepts it.
        warmer.__exit__()
        warmer = start_warmer("second-warmer")
        warmer.wait_for(lambda: "a router has another config" in warmer.stderr)
        assert snapshot.exists()

        old_router.__exit__()
        warmer.wait_for(lambda: not snapshot.exists())


def test_a_refused_edit_does_not_hide_the_accepted_one_before_it(tmp_path, snapshot):
    path, address = tmp_path / "warmlane.toml", free_address()
    path.write_text(config(address, "web"))
    (tmp_path / "warm.jsonl").touch()
    env = patching(tmp_path / "patches", router=QUICK_ROUTER, warmer=QUICK_WARMER)
    flags = f"--config={path}", f"--engine=unix:{tmp_path}/none"
    socket, state = f"unix:{tmp_path}/w", f"--state-dir={tmp_path / 'state'}"
    with Service(tmp_path / "warmer", "warmer", state, *flags, env=env, address=socket) as warmer:
        warmer.wait_for(lambda: warmer.logs("warmer listening"))
        edit(tmp_path, accepted := config(address, "other"), warmer)
        edit(tmp_path, config(free_address(), "third"), warmer)
        (own := tmp_path / "router.toml").write_text(accepted)
        flags = f"--config={own}", flags[1], f"--warmer={socket}"
        with Service(tmp_path / "router", "router", *flags, env=env, listen_flag=False):
            warmer.wait_for(lambda: not snapshot.exists())
