"""Certificates for tests."""

import trustme

NAMES = ("warmlane.internal", "localhost", "127.0.0.1")


class Authority:
    def __init__(self):
        self._ca = trustme.CA()
        self.pem = self._ca.cert_pem.bytes()

    def write(self, folder, names=NAMES, trusting=None, **validity):
        """Writes a fresh tls.crt and tls.key, and a ca.crt with `trusting`, or else this authority.

        `validity` is `not_before` and `not_after`. Returns the folder.
        """
        folder.mkdir(parents=True, exist_ok=True)
        issued = self._ca.issue_cert(*names, **validity)
        (folder / "ca.crt").write_bytes(b"".join(each.pem for each in trusting or [self]))
        (folder / "tls.crt").write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
        (folder / "tls.key").write_bytes(issued.private_key_pem.bytes())
        return folder
