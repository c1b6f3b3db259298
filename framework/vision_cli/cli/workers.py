"""`vision-cli worker`, `workers`, `db` and `doctor`: running the installation."""

import os
import signal
import subprocess
import threading
import time
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from vision_cli.cli.output import AsJson, client, print_json, print_table, say, tell
from vision_cli.errors import plural

top = typer.Typer()
app = typer.Typer(help="List and stop workers.", no_args_is_help=True)
db = typer.Typer(help="Look after the database.", no_args_is_help=True)


def _commas(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or [] for part in value.split(",")]


@top.command()
def worker(
    queue: Annotated[
        list[str] | None,
        typer.Option("--queue", "--queues", help="Queues to serve, as default,big. By default, default."),
    ] = None,
    devices: Annotated[
        list[str] | None,
        typer.Option("--devices", "--device", help="GPU numbers, cpu or mps, as 0,1 or cpu,cpu. By default, all GPUs."),
    ] = None,
    gpus: Annotated[int, typer.Option(metavar="N", min=1, help="GPUs per worker, for runs that ask for several.")] = 1,
    threads: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Threads per worker. By default, an equal share.")
    ] = None,
) -> None:
    """Run a worker for each device, until stopped. Without a cluster, submit does this for you."""
    from vision_cli.jobs.local import DEFAULT_QUEUE, environment, worker_command
    from vision_cli.jobs.locks import require_posix
    from vision_cli.jobs.slots import make_slots
    from vision_cli.spec import Placement, validate

    require_posix()
    queues = [validate(Placement, {"queue": name}).queue for name in _commas(queue)] or [DEFAULT_QUEUE]
    commands = [worker_command(slot) for slot in make_slots(queues, _commas(devices), gpus, threads)]
    if len(commands) == 1:
        os.execve(commands[0][0], commands[0], environment())
    # In sessions of their own, so that Ctrl-C reaches each of them once, from here.
    start = partial(subprocess.Popen, env=environment(), start_new_session=True)
    processes, stopping = [start(command) for command in commands], threading.Event()

    def pass_on(*_: object) -> None:
        stopping.set()
        for process in processes:
            process.terminate()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
            signal.signal(number, pass_on)
    while None in (codes := [process.poll() for process in processes]):
        for index, code in enumerate(codes):
            if (code or 0) < 0 and not stopping.is_set():  # Killed, which would leave its device idle.
                processes[index] = start(commands[index])
        time.sleep(0.2)
    raise typer.Exit(any(codes))


@app.command("list")
def list_workers(as_json: AsJson = False) -> None:
    """List the live workers."""
    rows = [worker.as_dict() for worker in client().workers()]
    names = ["name", "host", "pid", "device", "threads", "queues", "version", "run", "state"]
    if as_json:
        print_json(rows)
    elif rows:
        cells = ([",".join(row[name]) if name == "queues" else row[name] for name in names] for row in rows)
        print_table([name.capitalize() for name in names], cells)
    else:
        tell("No worker is live.")


@app.command()
def stop(
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME", help="By default, all.")] = None,
    drain: Annotated[bool, typer.Option("--drain", help="Let each finish its current run first.")] = False,
    wait: Annotated[bool, typer.Option(help="Wait until they have stopped.")] = True,
    as_json: AsJson = False,
) -> None:
    """Stop workers. A run in progress is checkpointed and goes back to the queue."""
    stopped = client().stop_workers(*names or [], drain=drain, wait=wait)
    print_json(stopped) if as_json else say(f"{'Stopped' if wait else 'Stopping'} {plural(len(stopped), 'worker')}.")


@db.command()
def upgrade(as_json: AsJson = False) -> None:
    """Create or migrate a shared database's tables. The embedded database does this by itself."""
    from vision_cli.store.tables import SCHEMA

    before = client().upgrade()
    if as_json:
        print_json({"from": before, "to": SCHEMA})
    else:
        say(f"The database is {'already' if before == SCHEMA else 'now'} at schema {SCHEMA}.")


@top.command()
def doctor(as_json: AsJson = False) -> None:
    """Check the database, broker, storage, devices, workers and plugins."""
    findings = client().doctor()
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        print_table(["Part", "State", "Detail"], [[f.part, "ok" if f.ok else "problem", f.message] for f in findings])
    raise typer.Exit(not all(finding.ok for finding in findings))
