"""Under torchrun on several nodes, ranks agree on a secret and a port through torchrun's store."""

import contextlib
import importlib.util
import os
import secrets
import socket
import time
from typing import Any

from roundel import _core

# Below the ports that Linux hands out, so that it is still free after a restart.
_PORTS = range(20000, 29000)


def settings(start_timeout: str | None = None) -> dict[str, str]:
    """What the user has not set. The store keeps each value for later inits and for restarts."""
    wants_secret = not _given("ROUNDEL_SECRET") and not _given("ROUNDEL_SECRET_FILE")
    wants_port = not _given("ROUNDEL_RENDEZVOUS") and _given("ROUNDEL_PORTS") in ("", "0")
    if not (wants_secret or wants_port) or not _has_store_across_nodes():
        return {}
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    host = _given("MASTER_ADDR")
    store = TCPStore(host, int(_given("MASTER_PORT")), is_master=False)

    def agree(key: str, proposal: str) -> str:
        """The first proposal wins."""
        return bytes(store.compare_set(f"roundel/{key}", "", proposal)).decode()

    agreed = {}
    if wants_secret:
        agreed["ROUNDEL_SECRET"] = agree("secret", secrets.token_hex(16))
    if wants_port:
        if _given("RANK") == "0":
            # It listens on all addresses even if it was told "localhost".
            host, port = "0.0.0.0", agree("port", str(_free_port()))
        else:
            port = _await_port(store, float(start_timeout or _start_timeout()))
        agreed["ROUNDEL_RENDEZVOUS"] = f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
    return agreed


def _given(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _has_store_across_nodes() -> bool:
    return (
        _given("TORCHELASTIC_USE_AGENT_STORE") == "True"
        and _given("LOCAL_WORLD_SIZE") != _given("WORLD_SIZE")
        and not _given("ROUNDEL_SIZE")
        and importlib.util.find_spec("torch") is not None
    )


def _free_port() -> int:
    for _ in _PORTS:
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("", port := secrets.choice(_PORTS)))
            return port
    raise ValueError("Roundel found no free port; name some in ROUNDEL_PORTS")


def _await_port(store: Any, seconds: float) -> str:
    """Polled, since the store's own wait ignores Ctrl-C."""
    deadline = time.monotonic() + seconds
    # An empty proposal only reads. PyTorch 2.1 has no `check`.
    while not (port := store.compare_set("roundel/port", "", "")):
        if time.monotonic() > deadline:
            raise ValueError(
                "Roundel could not start: rank 0 did not call init within ROUNDEL_START_TIMEOUT"
            )
        time.sleep(0.02)
    return bytes(port).decode()


def _start_timeout() -> float:
    (setting,) = (s for s in _core.settings() if s.name == "ROUNDEL_START_TIMEOUT")
    if setting.problem:
        raise ValueError(setting.problem)
    return float(setting.value.rstrip("sS"))
