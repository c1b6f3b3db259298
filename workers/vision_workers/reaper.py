"""Taking back the runs of workers that have gone, and never of those that only shared an outage."""

import time

from sqlalchemy import select

from vision_cli.jobs import leases
from vision_cli.jobs.locks import is_held
from vision_cli.jobs.workers import life_lock
from vision_cli.settings import Settings
from vision_cli.store.database import Database
from vision_cli.store.records import Status
from vision_cli.store.tables import runs


class Reaper:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database, self.settings = database, settings
        # Wall-clock time, because a laptop's sleep must count as a break in contact.
        self._contact_since = self._last_look = time.time()

    def lost_contact(self) -> None:
        self._contact_since = time.time()

    def reap(self) -> int:
        """Call this several times in each lease. It returns how many runs it took back."""
        # Read before contact is judged: any later query may sit out a locked database, as leases lapse.
        with self.database.read() as connection:
            now = connection.scalar(select(self.database.now))
        if abs(time.time() - self._last_look) > self.settings.lease_seconds / 2:
            self.lost_contact()
        self._last_look = time.time()
        reaped = self._reap_dead() if self.settings.embedded else 0
        # After an outage every lease has lapsed, and their owners get a full one in which to renew.
        if self._last_look - self._contact_since > self.settings.lease_seconds:
            lapsed = runs.c.lease_until < now
            reaped += leases.reap(self.database, self.settings, lapsed, "its worker stopped answering")
        return reaped

    def _reap_dead(self) -> int:
        """On one machine a lock shows at once that a worker has died."""
        with self.database.read() as connection:
            holders = set(connection.scalars(select(runs.c.worker).where(runs.c.status == Status.RUNNING)))
        dead = [name for name in holders if not is_held(self.settings, life_lock(name))]
        return leases.reap(self.database, self.settings, runs.c.worker.in_(dead), "its worker died") if dead else 0
