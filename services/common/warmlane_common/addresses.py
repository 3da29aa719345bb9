"""Where a service listens: HOST:PORT, or unix:PATH."""

DEFAULT_ADDRESS = "127.0.0.1:50051"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65_535:
        raise ValueError(f'should be HOST:PORT, such as "{DEFAULT_ADDRESS}"')
    return host.strip("[]"), int(port)


def socket_path(address: str) -> str | None:
    return address.removeprefix("unix:") if address.startswith("unix:") else None


def check_address(address: str) -> str:
    if not socket_path(address):
        split_address(address)
    return address
