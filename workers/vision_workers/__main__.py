"""The worker process. `vision-cli worker` and `submit` start it; it is not meant to be typed."""

import argparse
import json
import logging
import os
import sys

from vision_cli.errors import VisionError, redact
from vision_cli.jobs import broker
from vision_cli.jobs.leases import FOREGROUND
from vision_cli.jobs.slots import Slot
from vision_cli.settings import load_settings
from vision_workers.worker import Worker


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("slot", type=lambda text: Slot(**json.loads(text)))
    parser.add_argument("--slot-lock", type=int)
    arguments = parser.parse_args()
    attached = arguments.slot.queues[0].startswith(FOREGROUND)
    handler = logging.StreamHandler()
    handler.setFormatter(_Redacting("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("vision").setLevel(logging.WARNING if attached else logging.INFO)
    broker.hide_other_projects_settings()  # Now, so that every job sees one environment.
    try:
        worker = Worker(load_settings(), arguments.slot, arguments.slot_lock, attached)
        worker.serve_one() if attached else worker.serve()
    except VisionError as error:
        print(f"Error: {redact(str(error))}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # Celery's threads may be waiting on a broker that is gone.
