"""Under torchrun on several nodes, ranks agree on a secret and a port through torchrun's store."""

import importlib.util

from roundel._store import Agreement, free_port, given, has_given_secret


def settings(start_timeout: str | None = None) -> dict[str, str]:
    """What the user has not set."""
    wants_port = not given("ROUNDEL_RENDEZVOUS") and given("ROUNDEL_PORTS") in ("", "0")
    if (has_given_secret() and not wants_port) or not _has_store_across_nodes():
        return {}
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    host, rank = given("MASTER_ADDR"), int(given("RANK"))
    store = TCPStore(host, int(given("MASTER_PORT")), is_master=False)
    agreement = Agreement(store, rank, int(given("WORLD_SIZE")), start_timeout)
    agreed = {} if has_given_secret() else {"ROUNDEL_SECRET": agreement.secret()}
    if wants_port:
        hosts = f"[{host}]" if ":" in host else host
        if rank == 0:
            # It listens beyond the loopback even if it was told "localhost".
            hosts, port = f"0.0.0.0,{hosts}", agreement.propose("port", str(free_port()))
        else:
            port = agreement.wait_for("port", 0)
        agreed["ROUNDEL_RENDEZVOUS"] = f"tcp://{hosts}:{port}"
    return agreed


def _has_store_across_nodes() -> bool:
    return (
        given("TORCHELASTIC_USE_AGENT_STORE") == "True"
        and given("LOCAL_WORLD_SIZE") != given("WORLD_SIZE")
        and not given("ROUNDEL_SIZE")
        and importlib.util.find_spec("torch") is not None
    )
