"""Connections, transactions and the schema's version, alike on SQLite and PostgreSQL."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    Double,
    Engine,
    Table,
    create_engine,
    event,
    exc,
    inspect,
    literal_column,
    make_url,
    text,
)

from vision_cli.errors import VisionError, redact
from vision_cli.settings import Settings
from vision_cli.store.tables import SCHEMA

_MIGRATION_LOCK = 0x76697369
_NOT_ALLOWED, _READ_ONLY = "42501", "25006"  # PostgreSQL's codes.
_CLOCKS = {
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
    "postgresql": "date_part('epoch', clock_timestamp())",
}


class DatabaseDown(VisionError):
    """The database cannot be used just now. Workers wait and try again."""


class Database:
    def __init__(self, settings: Settings) -> None:
        self.url = _url(settings)
        self.engine = _engine(self.url, settings)
        # Leases use the database's clock, because the workers' clocks may disagree.
        self.now: ColumnElement[float] = literal_column(_CLOCKS[self.engine.name], Double)

    @property
    def address(self) -> str:
        return (
            str(self.url.database) if self.engine.name == "sqlite" else redact(str(self.url).replace("+psycopg", "", 1))
        )

    @contextmanager
    def read(self, *, _writing: bool = False) -> Iterator[Connection]:
        try:
            with self.engine.connect() as connection, connection.begin():
                if self.engine.name == "sqlite":
                    # A deferred transaction that reads and then writes can lose another's update.
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if _writing else "BEGIN")
                yield connection
        except exc.DBAPIError as error:
            passing = isinstance(error, exc.OperationalError | exc.InterfaceError) or error.connection_invalidated
            state = getattr(error.orig, "sqlstate", None)
            cause = redact(str(error.orig)).strip().partition("\n")[0]
            if state == _NOT_ALLOWED:
                raise VisionError(
                    f"The database at {self.address} says: {cause}. Use the role that owns it, or GRANT this one more."
                ) from None
            if state == _READ_ONLY:  # A standby, in a failover. A new connection may find the primary.
                self.engine.dispose()
            elif not passing and type(error) is not exc.DatabaseError:
                raise
            server = "Check that it is running, and check VISION_DATABASE_URL."
            cure = "Check the file and its disk." if self.engine.name == "sqlite" else server
            raise DatabaseDown(f"Cannot use the database at {self.address}: {cause}. {cure}") from None

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self.read(_writing=True) as connection:
            yield connection

    def persist[Result](self, work: Callable[[Connection], Result], give_up: Callable[[], bool] = bool) -> Result:
        """Write, waiting out an outage. A lost reply repeats the work, so it must be safe to repeat."""
        while True:
            try:
                with self.write() as connection:
                    return work(connection)
            except DatabaseDown:
                if give_up():
                    raise
                time.sleep(0.5)

    def revision(self) -> str | None:
        with self.read() as connection:
            return _revision(connection)

    def upgrade(self) -> str | None:
        """Migrate to this code's schema in one transaction, and return the revision before."""
        from alembic import command, config  # Slow to import, and seldom needed.

        with self.write() as connection:
            if self.engine.name == "postgresql":
                connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
            before = _revision(connection)
            self.refuse_newer(before)
            setup = config.Config(attributes={"connection": connection})
            setup.set_main_option("script_location", "vision_migrations:.")
            command.upgrade(setup, "head")
        return before

    def refuse_newer(self, revision: str | None) -> None:
        if revision is not None and revision > SCHEMA:
            raise VisionError(
                f"The database at {self.address} was written by a newer vision-cli (schema {revision}; this "
                f"version knows {SCHEMA}). Upgrade vision-cli here. The database was not changed."
            )


def patiently[Result](read: Callable[[], Result]) -> Result:
    """Read, waiting out an outage, which is no reason to fail a run."""
    while True:
        with suppress(DatabaseDown):
            return read()
        time.sleep(0.5)


def open_database(settings: Settings) -> Database:
    """Connect and check the schema. The embedded database migrates itself."""
    database = Database(settings)
    revision = database.revision()
    database.refuse_newer(revision)
    if revision != SCHEMA:
        if not settings.embedded:
            state = "has no tables yet" if revision is None else "has an older schema"
            raise VisionError(f"The database at {database.address} {state}. Run `vision-cli db upgrade`.")
        database.upgrade()
    return database


def upsert(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert rows, replacing any that have the same primary key."""
    if not rows:
        return
    statement = import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)
    others = {name: statement.excluded[name] for name in rows[0] if not table.c[name].primary_key}
    connection.execute(statement.on_conflict_do_update(index_elements=table.primary_key, set_=others), rows)


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.execute(text("SELECT version_num FROM alembic_version")).scalar()


def _url(settings: Settings) -> URL:
    if settings.database_url is None:
        return URL.create("sqlite", database=str(settings.folder() / "vision.db"))
    try:
        url = make_url(settings.database_url)
    except exc.ArgumentError, ValueError:
        url = None
    # An unescaped @ would put part of the password into the host's name, and so into messages.
    if url is None or url.get_backend_name() not in ("postgres", "postgresql") or "@" in (url.host or ""):
        raise VisionError(
            "VISION_DATABASE_URL must look like postgresql://user:password@host:5432/name, with any special "
            "characters in the password percent-encoded."
        )
    return url.set(drivername="postgresql+psycopg")


def _engine(url: URL, settings: Settings) -> Engine:
    # PostgreSQL's JSON has no NaN; refusing it everywhere keeps the two databases alike.
    make = partial(create_engine, url, json_serializer=partial(json.dumps, allow_nan=False), hide_parameters=True)
    if url.drivername == "sqlite":
        engine = make(connect_args={"timeout": 60, "isolation_level": None})
        event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys = ON"))
        return engine
    timeouts = {
        "connect_timeout": 5,
        "keepalives_idle": 10,
        "keepalives_interval": 5,
        "keepalives_count": 3,
        "tcp_user_timeout": 30_000,
    }
    try:
        engine = make(pool_pre_ping=True, connect_args={k: v for k, v in timeouts.items() if k not in url.query})
    except ImportError:
        raise VisionError("PostgreSQL needs the cluster extra. In the checkout: pip install '.[cluster]'") from None

    @event.listens_for(engine, "connect")
    def _limit_idle_transactions(connection: Any, _: Any) -> None:
        # Otherwise a process that is paused mid-transaction keeps its run's row locked for ever.
        connection.execute(f"SET idle_in_transaction_session_timeout = {int(max(settings.lease_seconds, 5) * 1000)}")
        connection.commit()

    return engine
