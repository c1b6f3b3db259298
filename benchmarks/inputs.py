"""Large inputs, made once from the real datasets and kept in the work folder."""

import io
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Bench, Home


def large_photos(bench: Bench, count: int = 500) -> Path:
    """12-megapixel JPEGs of about 3 MB: real photos, enlarged, with a sensor's noise."""
    root = bench.work / "large_photos"
    if not (root / ".done").exists():
        noise = np.random.default_rng(0).normal(0, 4.5, (3000, 4000, 1)).astype(np.int16)
        for label in ("ants", "bees"):
            (root / label).mkdir(parents=True, exist_ok=True)
            for number, source in enumerate(sorted((bench.data / "hymenoptera/val" / label).iterdir())[:10]):
                pixels = np.asarray(Image.open(source).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC))
                Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(
                    data := io.BytesIO(), "JPEG", quality=92
                )
                for copy in range(count // 20):  # Other bytes, so that the cache cannot take them for one image.
                    (root / label / f"{number}-{copy}.jpg").write_bytes(data.getvalue() + bytes(copy))
        (root / ".done").touch()
        os.sync()
    return root


def small_files(bench: Bench, count: int) -> Path:
    root = bench.work / f"files_{count}"
    if not (root / ".done").exists():
        random = np.random.default_rng(count)
        for label in range(10):
            (root / str(label)).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            (root / str(number % 10) / f"{number}.ppm").write_bytes(b"P6 16 16 255 " + random.bytes(768))
        (root / ".done").touch()
        os.sync()
        time.sleep(2)  # Files newer than this are read again by every run.
    # Only the smaller set would stay in the page cache, so both start from the disk.
    for path in root.glob("*/*") if hasattr(os, "posix_fadvise") else ():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return root


def many_runs(home: Home, count: int) -> None:
    """One real run, and copies of its rows with other scores."""
    home.train("--plugin", "resnet_small", "-D", "count=600", "--epochs", 3, "--tag", "first")
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
    with closing(sqlite3.connect(home.path / "vision.db")) as database, database:
        for table, key in (
            ("runs", "id"),
            ("metrics", "run_id"),
            ("checkpoints", "run_id"),
            ("epoch_metrics", "run_id"),
        ):
            changed = {key: "i", "value": "abs(random() % 10000) / 10000.0"}
            columns = [changed.get(row[1], f'"{row[1]}"') for row in database.execute(f"PRAGMA table_info({table})")]
            database.execute(
                f"{numbers} INSERT INTO {table} SELECT {', '.join(columns)} FROM n, {table} WHERE {key} = 1"
            )
