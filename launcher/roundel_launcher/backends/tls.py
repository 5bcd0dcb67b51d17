"""Mutual TLS between a program and its actors or tasks, with keys that last for one job."""

import datetime
import ssl
import threading
from dataclasses import dataclass, field
from typing import Any

from roundel import __version__
from roundel_launcher.agent.stream import READ_BYTES
from roundel_launcher.backends.connection import Connection, Transport
from roundel_launcher.common.memory_file import MemoryFile


@dataclass(frozen=True)
class Credentials:
    """One side's key and certificate, and the only certificate that it accepts. All are PEM."""

    own: bytes = field(repr=False)
    trusted: bytes
    is_server: bool
    version: str = __version__

    def check_version(self) -> None:
        if self.version != __version__:
            raise RuntimeError(
                f"this host has Roundel {__version__}, but the driver has {self.version}"
            )

    def context(self) -> ssl.SSLContext:
        protocol = ssl.PROTOCOL_TLS_SERVER if self.is_server else ssl.PROTOCOL_TLS_CLIENT
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.trusted.decode())
        with MemoryFile(self.own) as file:
            context.load_cert_chain(file.path)
        return context


def new_credentials() -> tuple[Credentials, Credentials]:
    """For the calling program, which is the server, and for its actors or tasks."""
    server_key, server = _self_signed("roundel driver")
    client_key, client = _self_signed("roundel agent")
    return (
        Credentials(server_key + server, client, is_server=True),
        Credentials(client_key + client, server, is_server=False),
    )


def _self_signed(subject: str) -> tuple[bytes, bytes]:
    # Only the driver needs this package.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, subject)])
    # The key ends with the job. Closer dates would only fail on a host whose clock is wrong.
    dates = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM),
    )


class TlsConnection(Connection):
    """The constructor does the handshake, and raises OSError if that fails.

    Unlike an `ssl.SSLSocket`, it works on any transport, and lets one thread receive while another
    sends.
    """

    def __init__(self, transport: Transport, credentials: Credentials) -> None:
        super().__init__(transport)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._lock = threading.Lock()
        try:
            context = credentials.context()
            self._tls = context.wrap_bio(self._incoming, self._outgoing, credentials.is_server)
            while not self._advance_handshake():
                if not self._receive_records():
                    raise ConnectionError("the other side closed the connection in the handshake")
        except OSError:
            self.close()
            raise

    def readinto(self, buffer: Any) -> int:
        while True:
            try:
                with self._lock:
                    data = self._tls.read(len(buffer))
                buffer[: len(data)] = data
                return len(data)
            except ssl.SSLWantReadError:
                if not self._receive_records():
                    return 0

    def write(self, data: Any) -> int:
        """`MessageStream` calls it from one thread at a time, which keeps the records in order."""
        rest = memoryview(data)
        while rest:
            with self._lock:
                while rest and self._outgoing.pending < READ_BYTES:
                    rest = rest[self._tls.write(rest[:READ_BYTES]) :]
                records = self._outgoing.read()
            self._transport.sendall(records)
        return len(data)

    def _advance_handshake(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            if records := self._outgoing.read():
                self._transport.sendall(records)
        return True

    def _receive_records(self) -> bool:
        records = self._transport.recv(READ_BYTES)
        with self._lock:
            self._incoming.write(records)
        return bool(records)
