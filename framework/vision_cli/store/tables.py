"""The schema. A change here needs a migration in vision_migrations, and a new SCHEMA."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

from vision_cli.errors import storable

SCHEMA = "0001"


class AnyText(TypeDecorator[str]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and storable(value)


class Moment(TypeDecorator[datetime]):
    """A time in UTC. SQLite would drop the zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


Document = JSON(none_as_null=True)
metadata = MetaData(naming_convention={"pk": "pk_%(table_name)s", "fk": "fk_%(table_name)s_%(column_0_name)s"})


def _run_id(*, key: bool = True) -> Column[Any]:
    return Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), primary_key=key, nullable=False)


runs = Table(
    "runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("parent_id", ForeignKey("runs.id", ondelete="CASCADE")),
    Column("kind", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("name", AnyText),
    Column("user", AnyText, nullable=False),
    # What a worker needs in order to take the run.
    Column("queue", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("device", Text, nullable=False),
    Column("gpus", Integer, nullable=False),
    Column("plugin", AnyText),
    Column("dataset", AnyText),
    Column("local", Document),  # A local run's interpreter, folder and variables.
    Column("local_devices", Text),  # The devices that its submitter could see.
    # The lease. `attempt` fences writes; `strikes` counts the attempts that were lost.
    Column("attempt", Integer, nullable=False, default=0),
    Column("strikes", Integer, nullable=False, default=0),
    Column("worker", AnyText),
    Column("lease_until", Double),
    Column("cancel_requested", Boolean, nullable=False, default=False),
    Column("created_at", Moment, nullable=False),
    Column("started_at", Moment),
    Column("finished_at", Moment),
    Column("request", Document, nullable=False),
    Column("config", Document),
    Column("data", Document),
    Column("manifest", Text),
    Column("provenance", Document),
    Column("progress", Document),
    Column("epoch", Integer),
    Column("best_epoch", Integer),
    Column("results", Document),
    Column("error", AnyText),
    Column("traceback", AnyText),
    Index("ix_runs_parent", "parent_id", "id"),
    sqlite_autoincrement=True,  # Otherwise SQLite gives a deleted run's id to the next.
)
Index("ix_runs_line", runs.c.status, runs.c.priority.desc(), runs.c.id)

tags = Table("tags", metadata, _run_id(), Column("tag", AnyText, primary_key=True), Index("ix_tags_tag", "tag"))
aliases = Table("aliases", metadata, Column("name", AnyText, primary_key=True), _run_id(key=False))
metrics = Table(
    "metrics",
    metadata,
    _run_id(),
    Column("name", Text, primary_key=True),
    Column("value", Double, nullable=False),
    Index("ix_metrics_ranking", "name", "value", "run_id"),
)
epoch_metrics = Table(
    "epoch_metrics",
    metadata,
    _run_id(),
    Column("epoch", Integer, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Double, nullable=False),
)
step_losses = Table(
    "step_losses",
    metadata,
    _run_id(),
    Column("step", BigInteger, primary_key=True),
    Column("loss", Double, nullable=False),
)
checkpoints = Table(
    "checkpoints",
    metadata,
    _run_id(),
    Column("kind", Text, primary_key=True),
    Column("path", Text, nullable=False),
    Column("step", BigInteger, nullable=False),
    Column("sha256", Text, nullable=False),
)
predictions = Table(
    "predictions",
    metadata,
    _run_id(),
    Column("split", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("sample", AnyText, nullable=False),
    Column("label", AnyText, nullable=False),
    Column("predicted", AnyText, nullable=False),
    Column("confidence", Double, nullable=False),
    Column("label_confidence", Double, nullable=False),
)
skipped = Table(
    "skipped",
    metadata,
    _run_id(),
    Column("position", Integer, primary_key=True),
    Column("path", AnyText, nullable=False),
    Column("reason", AnyText, nullable=False),
)
logs = Table(
    "logs",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    _run_id(key=False),
    Column("at", Moment, nullable=False),
    Column("text", AnyText, nullable=False),
    Index("ix_logs_run", "run_id", "id"),
)
sources = Table("sources", metadata, Column("sha256", Text, primary_key=True), Column("text", AnyText, nullable=False))
workers = Table(
    "workers",
    metadata,
    Column("name", AnyText, primary_key=True),
    Column("host", AnyText, nullable=False),
    Column("pid", Integer, nullable=False),
    Column("version", Text, nullable=False),
    Column("schema", Text, nullable=False),
    Column("slot", Document, nullable=False),
    Column("plugins", Document, nullable=False),
    Column("live_until", Double, nullable=False),
    Column("stop", Text),
    Column("problem", AnyText),
)
facts = Table("facts", metadata, Column("name", Text, primary_key=True), Column("value", Text, nullable=False))
