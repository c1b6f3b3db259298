"""`serve` under load."""

import asyncio
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx2

from benchmarks import inputs
from benchmarks.harness import COMMAND, ROOT, Bench, ratio
from benchmarks.reading import frozen_resnet18


async def _load(port: int, images: list[bytes], count: int) -> float:
    """Seconds for 16 clients to get so many answers. Any error ends the benchmark."""
    async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as web:
        for _ in range(300):
            with suppress(httpx2.TransportError):
                await web.get("/health")
                break
            await asyncio.sleep(0.1)

        async def client(first: int, total: int) -> None:
            for number in range(first, total, 16):
                (await web.post("/predict", files={"file": images[number % len(images)]})).raise_for_status()

        await asyncio.gather(*(client(first, 16) for first in range(16)))
        started = time.perf_counter()
        await asyncio.gather(*(client(first, count) for first in range(16)))
        return time.perf_counter() - started


def serve(bench: Bench) -> None:
    """`serve` against a plain FastAPI endpoint on the same ResNet-18, with 16 clients."""
    with bench.home() as home:
        model = frozen_resnet18(bench, home)
    folders = {
        "500 px photos": (bench.data / "hymenoptera/val/bees", 256),
        "12 MP photos": (inputs.large_photos(bench) / "bees", 64),
    }
    for name, (folder, count) in folders.items():
        images, times = [path.read_bytes() for path in sorted(folder.iterdir())[:64]], []
        commands = {
            "serve": [COMMAND, "serve", model, "--port"],
            "FastAPI": [sys.executable, f"{ROOT}/benchmarks/peers/plain_api.py", model],
        }
        for side, command in commands.items():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port = listener.getsockname()[1]
            server = subprocess.Popen([*command, str(port)], stderr=subprocess.DEVNULL)
            try:
                seconds = [asyncio.run(_load(port, images, count)) for _ in bench.seeds]
            finally:
                server.terminate()
                server.wait()
            times.append(
                bench.report(
                    "serve", f"{side}, {name}", seconds, per_second=f"{count / sorted(seconds)[len(seconds) // 2]:.1f}"
                )
            )
        ratio("serve", name, times[1] / times[0], 2)
