"""When the links between hosts are surveyed, and which hosts the result keeps out."""

from collections.abc import Collection

from roundel_launcher.common.hosts import Host
from roundel_launcher.driver.elastic.effects import Effects
from roundel_launcher.driver.elastic.generation import Generation
from roundel_launcher.driver.elastic.host_manager import Link, Roster
from roundel_launcher.network.links import Cut, outcasts

# How long those who are ready wait for others that set out with them, to save a regrouping.
SECONDS_TO_GATHER = 5.0


class Admission:
    def __init__(self, roster: Roster, effects: Effects) -> None:
        self._roster = roster
        self._effects = effects
        # The hosts of the survey that is under way, each with the time of its application then.
        self._surveyed: dict[Host, float] = {}
        self._applied: dict[Host, float] = {}

    def apply(self, host: Host, now: float) -> None:
        self._roster.sites[host].link, self._applied[host] = Link.CHECKED, now

    def is_a_host_coming(self) -> bool:
        return bool(self._roster.hosts(Link.CONNECTING, Link.CHECKED))

    def survey_new_hosts(self, now: float) -> None:
        if new := self._roster.hosts(Link.CHECKED):
            waited = now - min(self._applied[host] for host in new)
            if waited >= SECONDS_TO_GATHER or not self._roster.hosts(Link.CONNECTING):
                self._survey()

    def doubts(self, generation: Generation) -> bool:
        """Ranks that all live and yet lost each other would do so again, if a link is cut."""
        if not generation.is_mysterious() or len({w.host for w in generation.seated}) == 1:
            return False
        generation.is_surveyed = generation.is_surveyed or self._survey()
        return bool(self._surveyed)

    def conclude(self, cuts: Collection[Cut], generation: Generation) -> dict[Host, str]:
        """The hosts that must go, with the reasons. A generation that works keeps its own."""
        sites, linked = self._roster.sites, self._roster.hosts(Link.CHECKED, Link.SURVEYED)
        # Of a host that has left and come back meanwhile, the survey tells nothing.
        present = [host for host in linked if self._surveyed.get(host) == self._applied[host]]
        self._surveyed = {}
        if not any(cut.caller == cut.callee for cut in cuts):  # Otherwise no call was made.
            for host in present:
                sites[host].link = Link.SURVEYED

        holders = [worker.host for worker in generation.members() if worker.has_state]

        def worth(host: Host) -> tuple[int, int, int]:
            return holders.count(host), sites[host].slots, -present.index(host)

        cuts = [cut for cut in cuts if cut.caller in present and cut.callee in present]
        spared = {worker.host for worker in generation.members() if generation.is_working()}
        return {
            host: reason
            for host, reason in outcasts(cuts, set(holders), worth).items()
            if host not in spared or Cut(host, host, reason) in cuts
        }

    def _survey(self) -> bool:
        """Whether one could begin."""
        if self._surveyed:
            return False
        hosts = self._roster.hosts(Link.CHECKED, Link.SURVEYED)
        self._surveyed = {host: self._applied[host] for host in hosts}
        self._effects.survey(hosts)
        return True
