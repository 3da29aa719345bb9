"""Two routers, two engines, a warmer and Valkey, as separate processes over TCP with mutual TLS."""

import contextlib
import itertools

from tests.certificates import Authority
from tests.processes import Service, free_address
from tests.valkey import Valkey
from warmlane.client import Client
from warmlane.v1 import admin_pb2

ADMIN_KEY = "the-admin-key-of-the-cluster"
ROUTERS, ENGINES = ("router-a", "router-b"), ("engine-a", "engine-b")


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, model_path, tenants, cells=4096, env=None):
        """`tenants` is that part of the config."""
        super().__init__()
        self.folder, self._env = folder, env
        self.services = {}  # The latest of each name.
        self.history = []
        self._starts = itertools.count()
        tls, config = folder / "tls", folder / "warmlane.toml"
        tls.mkdir(parents=True)
        Authority().write(tls)
        config.write_text(
            f'admin_keys = ["{ADMIN_KEY}"]\n[models.default]\nsource = "{model_path}"\n{tenants}'
        )
        self.valkey = Valkey(folder / "valkey", tls)
        self.addresses = {name: free_address() for name in (*ENGINES, "warmer", *ROUTERS)}
        secure = f"--internal-tls={tls}"
        linked = [secure, f"--config={config}", *(f"--engine={self.addresses[e]}" for e in ENGINES)]
        engine = ["engine", secure, f"--model={model_path}", "--threads=1"]
        engine += ["--warming-timeout=30s", f"--max-batch-total-tokens={cells}"]
        router = ["router", *linked, f"--warmer={self.addresses['warmer']}"]
        router.append(f"--valkey={self.valkey.url}")
        self._commands = {
            "warmer": ["warmer", *linked, f"--state-dir={folder / 'state'}"],
            **dict.fromkeys(ENGINES, engine),
            **{
                name: [*router, f"--health-listen={free_address()}", f"--state-dir={folder / name}"]
                for name in ROUTERS
            },
        }

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.enter_context(self.valkey)
            for name in self._commands:
                self.start(name)
            self.wait_until_whole()
            undo.pop_all()
        return self

    def start(self, name):
        folder = self.folder / f"{name}-{next(self._starts)}"
        options = {"address": self.addresses[name], "env": self._env}
        self.services[name] = self.enter_context(Service(folder, *self._commands[name], **options))
        self.history.append(self.services[name])

    def status(self, router):
        with Client(self.addresses[router], ADMIN_KEY) as client:
            return client.status(timeout=30)

    def wait_until_whole(self):
        def is_whole(router):
            for name, service in self.services.items():
                assert service.process.poll() is None, f"{name} ended: {service.process.returncode}"
            status = self.status(router)
            serving = [e.state == admin_pb2.ENGINE_STATE_SERVING for e in status.engines]
            return serving == [True, True] and status.limits_shared and status.HasField("warmer")

        for router in ROUTERS:
            self.services[router].wait_until_serving().wait_for(lambda r=router: is_whole(r))
