"""The Celery app. A message only wakes a worker, so losing or repeating one is harmless."""

import os
import sqlite3
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from typing import Any

from celery import Celery
from celery.exceptions import SecurityWarning
from filelock import FileLock

from vision_cli.errors import VisionError, redact
from vision_cli.settings import Settings

WAKE = "vision.wake"
_TIMEOUT_SECONDS = 3
_POLL_SECONDS = 0.05


class BrokerDown(VisionError):
    """Runs still start without the broker, when an idle worker next sweeps the queue."""


def queue_name(queue: str) -> str:
    return f"vision.{queue}"


def _connect(settings: Settings) -> sqlite3.Connection:
    connection = sqlite3.connect(settings.folder() / "broker.db", timeout=30, check_same_thread=False)
    connection.execute("PRAGMA synchronous = OFF")  # Nothing in this file is worth waiting for the disk.
    return connection


def hide_other_projects_settings() -> dict[str, str]:
    """Celery lets its variables beat our settings. Returns those that were taken out of the environment."""
    return {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("CELERY_")}


def _make_app(settings: Settings) -> Any:
    options: dict[str, Any]
    if settings.broker_url is None:
        from kombu.transport.sqlalchemy import Transport

        Transport.polling_interval = _POLL_SECONDS  # As an option, it would be passed on to SQLAlchemy.
        # Not every path survives in a URL, so the file is opened here. kombu keeps an engine per URL for ever,
        # so the URL names the file itself: a home that is deleted and made again gets a new one.
        _connect(settings).close()
        status = (settings.home / "broker.db").stat()
        url = f"sqla+sqlite:///{status.st_dev}-{status.st_ino}"
        options = {"creator": partial(_connect, settings)}
    else:
        url = settings.broker_url
        if url.startswith("rediss:") and "ssl_cert_reqs=" not in url:  # kombu would trust any certificate.
            url += f"{'&' if '?' in url else '?'}ssl_cert_reqs=required"
        options = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
    app = Celery("vision", broker=url, set_as_current=False, fixups=[])
    app.conf.update(
        broker_transport_options=options,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        accept_content=["json"],
        task_serializer="json",
        task_default_queue=queue_name("default"),
        task_ignore_result=True,
        # A busy worker keeps its one message unacknowledged, so the next goes to an idle worker.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    return app


def _alone(settings: Settings) -> AbstractContextManager[Any]:
    """kombu makes its SQLite tables and queues with a check and then a write, which races."""
    return FileLock(settings.folder("locks") / "broker.lock", timeout=60) if settings.embedded else nullcontext()


def wake(settings: Settings, queues: Iterable[str], times: int = 1) -> None:
    """Declare each queue and send it so many wake-ups. With none, this only tests the connection."""
    hidden = hide_other_projects_settings()
    try:
        app = _make_app(settings)
        with _alone(settings), app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            for queue in map(queue_name, queues):
                app.amqp.queues[queue](connection.default_channel).declare()
                for _ in range(times):
                    app.send_task(WAKE, queue=queue, connection=connection, retry=False, ignore_result=True)
    except Exception as error:  # kombu lets each transport's own errors through.
        where = "in the home folder" if settings.broker_url is None else f"at {redact(settings.broker_url)}"
        cause = redact(str(error)).partition("\n")[0].rstrip(".")
        raise BrokerDown(f"Cannot reach the broker {where}: {cause}.") from None
    finally:
        os.environ.update(hidden)


def listen(settings: Settings, name: str, queues: Iterable[str], woken: Callable[[], None]) -> None:
    """Be a Celery worker that calls `woken` for each message, until the process ends."""
    warnings.filterwarnings("ignore", category=SecurityWarning)  # About root and pickle, which we never accept.
    app = _make_app(settings)

    def on_message() -> None:  # Celery needs a function with a name.
        woken()

    app.task(name=WAKE)(on_message)
    celery = app.Worker(
        hostname=f"vision@{name}",
        queues=list(map(queue_name, queues)),
        pool_cls="threads",
        concurrency=1,
        quiet=True,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
    )
    # Its signal handlers would undo nohup, restart the process on SIGHUP and drop the run on SIGQUIT.
    celery.install_platform_tweaks = lambda _: None
    celery.start()


def prune(settings: Settings) -> None:
    """kombu only hides the SQLite messages that it has delivered."""
    if settings.embedded:
        with suppress(sqlite3.Error), closing(_connect(settings)) as connection, connection:
            connection.execute("DELETE FROM kombu_message WHERE NOT visible")
