"""A real Valkey on a free port."""

import socket
import subprocess

import valkey

from tests.processes import free_address, tool, wait_until
from warmlane_common.rpc.addresses import split_address


class Valkey:
    """With `certificates`, it speaks TLS only and demands a client's. It keeps nothing on disk."""

    def __init__(self, folder, certificates=None):
        folder.mkdir(parents=True, exist_ok=True)
        self._address = host, port = split_address(free_address())
        self._command = [tool("valkey-server"), "--bind", host, "--save", ""]
        self._command += ["--logfile", folder / "log"]
        self._options = {}
        if certificates:
            crt, key, ca = (certificates / name for name in ("tls.crt", "tls.key", "ca.crt"))
            self._command += ["--port", "0", "--tls-port", str(port), "--tls-cert-file", crt]
            self._command += ["--tls-key-file", key, "--tls-ca-cert-file", ca]
            self._options = {"ssl_certfile": crt, "ssl_keyfile": key, "ssl_ca_certs": ca}
        else:
            self._command += ["--port", str(port)]
        self.url = f"{'valkeys' if certificates else 'valkey'}://{host}:{port}"

    def start(self):
        self.process = subprocess.Popen(self._command)
        wait_until(self._listens)

    def client(self):
        return valkey.Valkey.from_url(self.url, **self._options)

    def leases(self):
        with self.client() as client:
            return sum(client.zcard(key) for key in client.keys("warmlane:v1:*:streams"))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(self._address) == 0
