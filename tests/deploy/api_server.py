"""A real kube-apiserver with its etcd, on loopback. No controller runs, and no kubelet."""

import contextlib
import json
import secrets
import subprocess

import trustme

from tests.certificates import Authority
from tests.processes import free_address, tool, wait_until


class ApiServer(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.kubeconfig = folder / "kubeconfig"

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self._start()
            undo.pop_all()
        return self

    def kubectl(self, *arguments, given=None):
        command = [tool("kubectl"), f"--kubeconfig={self.kubeconfig}", "--namespace=warmlane"]
        command += [f"--cache-dir={self.folder / 'cache'}", *arguments]
        return subprocess.run(command, input=given, capture_output=True, text=True, timeout=120)

    def apply(self, text, *flags):
        """Fails on an unknown field, and on a warning, which is what Pod Security gives."""
        strictly = ["--validate=strict", "--warnings-as-errors", "--filename=-"]
        return self.kubectl("apply", *strictly, *flags, given=text)

    def objects(self, kinds):
        """As the server stores them, by kind and name."""
        items = json.loads(self.kubectl("get", kinds, "--output=json").stdout)["items"]
        return {(item["kind"], item["metadata"]["name"]): item for item in items}

    def _start(self):
        folder, token = self.folder, secrets.token_hex()
        address, etcd, peer = free_address(), f"http://{free_address()}", f"http://{free_address()}"
        Authority().write(folder)
        trustme.CA().private_key_pem.write_to_path(folder / "accounts.key")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://{address}", "certificate-authority": str(folder / "ca.crt")}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(kubeconfig))
        self._spawn(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
        )
        server = self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={address.partition(':')[2]}",
            f"--tls-cert-file={folder / 'tls.crt'}",
            f"--tls-private-key-file={folder / 'tls.key'}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--service-account-issuer=warmlane-tests",
            f"--service-account-key-file={folder / 'accounts.key'}",
            f"--service-account-signing-key-file={folder / 'accounts.key'}",
            "--disable-admission-plugins=ServiceAccount",  # A controller would create them.
        )

        def is_ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()
            return self.kubectl("get", "--raw=/readyz").returncode == 0

        wait_until(is_ready, timeout=120)

    def _spawn(self, program, *arguments):
        with (self.folder / f"{program}.log").open("w") as log:
            process = subprocess.Popen([tool(program), *arguments], stdout=log, stderr=log)
        self.enter_context(process)
        self.callback(process.kill)
        return process
