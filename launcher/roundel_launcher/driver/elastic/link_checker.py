"""Decides when the links between hosts are tested, and which hosts the result evicts."""

from collections.abc import Collection

from roundel_launcher.common.hosts import Host
from roundel_launcher.driver.elastic.actions import Actions
from roundel_launcher.driver.elastic.generation import Generation
from roundel_launcher.driver.elastic.host_manager import Connection, HostManager
from roundel_launcher.network.links import BrokenLink, hosts_to_evict

# Ready hosts and workers wait this long for those still starting, so that all join at once.
GATHER_SECONDS = 5.0


class LinkChecker:
    def __init__(self, hosts: HostManager, actions: Actions) -> None:
        self._hosts = hosts
        self._actions = actions
        self._added_at: dict[Host, float] = {}
        # The hosts of the test that is under way, each with its `_added_at` as the test began.
        self._under_test: dict[Host, float] = {}

    def add(self, host: Host, now: float) -> None:
        self._hosts.states[host].connection, self._added_at[host] = Connection.CHECKED, now

    def is_a_host_coming(self) -> bool:
        return bool(self._hosts.hosts(Connection.CONNECTING, Connection.CHECKED))

    def check_new_hosts(self, now: float) -> None:
        if new := self._hosts.hosts(Connection.CHECKED):
            waited = now - min(self._added_at[host] for host in new)
            if waited >= GATHER_SECONDS or not self._hosts.hosts(Connection.CONNECTING):
                self._start_test()

    def check_after_error(self, generation: Generation) -> bool:
        """Whether the next generation must wait for a test, which this starts if need be.

        If ranks that are all alive lost each other to a broken link, they would do so again.
        """
        is_one_host = len({worker.host for worker in generation.workers}) == 1
        if is_one_host or not generation.has_unexplained_error():
            return False
        generation.are_links_checked = generation.are_links_checked or self._start_test()
        return bool(self._under_test)

    def conclude(self, links: Collection[BrokenLink], generation: Generation) -> dict[Host, str]:
        """The hosts that must go, with the reasons. A running generation keeps its hosts."""
        states = self._hosts.states
        connected = self._hosts.hosts(Connection.CHECKED, Connection.READY)
        # The test says nothing about a host that has left and come back meanwhile.
        tested = [host for host in connected if self._under_test.get(host) == self._added_at[host]]
        self._under_test = {}
        if not any(link.source == link.target for link in links):  # Otherwise nothing was probed.
            for host in tested:
                states[host].connection = Connection.READY

        with_state = [worker.host for worker in generation.members() if worker.has_state]

        def priority(host: Host) -> tuple[int, int, int]:
            return with_state.count(host), states[host].slots, -tested.index(host)

        links = [link for link in links if link.source in tested and link.target in tested]
        spared = {worker.host for worker in generation.members() if generation.is_running()}
        return {
            host: reason
            for host, reason in hosts_to_evict(links, set(with_state), priority).items()
            if host not in spared or BrokenLink(host, host, reason) in links
        }

    def _start_test(self) -> bool:
        """False if another is under way."""
        if self._under_test:
            return False
        hosts = self._hosts.hosts(Connection.CHECKED, Connection.READY)
        self._under_test = {host: self._added_at[host] for host in hosts}
        self._actions.check_links(hosts)
        return True
