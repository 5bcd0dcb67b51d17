"""Agrees on a secret and a port among ranks that share only a PyTorch store.

Anyone who can reach such a store can read and write it. So if all ranks see the same secret file in
the user's home, the job's secret is derived from that file. Otherwise it has to go through the
store.
"""

import contextlib
import hmac
import importlib.util
import os
import secrets
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

from roundel._runtime import settings

# Below Linux's ephemeral ports, so that the chosen port is still free after a restart.
_PORTS = range(20000, 29000)


def getenv(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def has_user_secret() -> bool:
    return bool(getenv("ROUNDEL_SECRET") or getenv("ROUNDEL_SECRET_FILE"))


def free_port() -> int:
    for _ in _PORTS:
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("", port := secrets.choice(_PORTS)))
            return port
    raise ValueError("Roundel found no free port; name some in ROUNDEL_PORTS")


class StoreRendezvous:
    """Each key is written once, and stays in the store for later `init` calls and for restarts."""

    def __init__(self, store: Any, rank: int, size: int, start_timeout: str | None) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._deadline = time.monotonic() + float(
            start_timeout or settings.seconds("ROUNDEL_START_TIMEOUT")
        )

    def propose(self, key: str, value: str) -> str:
        """Set the key unless it is set, and return its value.

        An empty value only reads the key, since PyTorch 2.1's store has no `check`.
        """
        return bytes(self._store.compare_set(f"roundel/{key}", "", value)).decode()

    def wait_for(self, key: str, rank: int) -> str:
        """Poll for a key that `rank` sets. The store's own wait would ignore Ctrl-C."""
        while not (value := self.propose(key, "")):
            if time.monotonic() > self._deadline:
                raise ValueError(
                    f"Roundel could not start: rank {rank} did not call init within "
                    "ROUNDEL_START_TIMEOUT"
                )
            time.sleep(0.01)
        return value

    def secret(self) -> str:
        if self._rank == 0:
            with contextlib.suppress(OSError, RuntimeError):  # There may be no home to write to.
                _create_home_secret()
            self.propose("nonce", secrets.token_hex(16))
        nonce = self.wait_for("nonce", 0)
        home = _read_home_secret()
        self.propose(f"home/{self._rank}", _sign(home, "check", nonce))
        if self._rank == 0:
            checks = {self.wait_for(f"home/{rank}", rank) for rank in range(self._size)}
            self.propose("secret", "home" if len(checks) == 1 else secrets.token_hex(16))
        choice = self.wait_for("secret", 0)
        return _sign(home, "secret", nonce) if choice == "home" else choice


def _home_secret() -> Path:
    """Jobs under srun use the same file."""
    return Path.home() / ".roundel-secret"


def _create_home_secret() -> None:
    """Create the file atomically, with mode 0600. An existing file is kept."""
    if _home_secret().exists():
        return
    with tempfile.NamedTemporaryFile("w", dir=Path.home(), prefix=".roundel-secret.") as temporary:
        temporary.write(secrets.token_hex(32))
        temporary.flush()
        os.link(temporary.name, _home_secret())


def _read_home_secret() -> bytes:
    """Return random bytes if the file is missing or other users can access it."""
    with contextlib.suppress(OSError, RuntimeError):
        if _home_secret().stat().st_mode & 0o077 == 0 and (text := _home_secret().read_bytes()):
            return text
    return secrets.token_bytes(32)


def _sign(key: bytes, purpose: str, nonce: str) -> str:
    return hmac.new(key, f"{purpose} {nonce}".encode(), "sha256").hexdigest()


def torchrun_settings(start_timeout: str | None = None) -> dict[str, str]:
    """For a multi-node torchrun job, agree on the secret and the address unless they are set."""
    wants_port = not getenv("ROUNDEL_RENDEZVOUS") and getenv("ROUNDEL_PORTS") in ("", "0")
    if (has_user_secret() and not wants_port) or not _has_store_across_nodes():
        return {}
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    host, rank = getenv("MASTER_ADDR"), int(getenv("RANK"))
    store = TCPStore(host, int(getenv("MASTER_PORT")), is_master=False)
    rendezvous = StoreRendezvous(store, rank, int(getenv("WORLD_SIZE")), start_timeout)
    agreed = {} if has_user_secret() else {"ROUNDEL_SECRET": rendezvous.secret()}
    if wants_port:
        hosts = f"[{host}]" if ":" in host else host
        if rank == 0:
            # Rank 0 listens on all addresses, even if MASTER_ADDR is "localhost".
            hosts, port = f"0.0.0.0,{hosts}", rendezvous.propose("port", str(free_port()))
        else:
            port = rendezvous.wait_for("port", 0)
        agreed["ROUNDEL_RENDEZVOUS"] = f"tcp://{hosts}:{port}"
    return agreed


def _has_store_across_nodes() -> bool:
    return (
        getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
        and getenv("LOCAL_WORLD_SIZE") != getenv("WORLD_SIZE")
        and not getenv("ROUNDEL_SIZE")
        and importlib.util.find_spec("torch") is not None
    )
