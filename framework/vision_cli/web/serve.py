"""The prediction server. Requests that arrive while the model is busy share its next batch."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from pydantic import BaseModel

from vision_cli.cores import usable_cores
from vision_cli.data.decode import Pixels
from vision_cli.inference.predictor import Predictor
from vision_cli.web.guard import MAX_REQUEST_BYTES
from vision_cli.web.uploads import MAX_IMAGES, MAX_UPLOAD_PIXELS, pixels_of, uploaded

TopK = Annotated[int, Query(ge=1, description="How many classes to list.")]
MinConfidence = Annotated[float, Query(ge=0, le=1, description="Below this, the label is 'unsure'.")]
_FILE = {"type": "string", "format": "binary"}


class Choice(BaseModel):
    label: str
    confidence: float


class Answer(BaseModel):
    path: str
    label: str
    confidence: float
    unsure: bool
    top: list[Choice]


class Batcher:
    """One thread runs the model, on whatever is waiting. A lone request never waits for company."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._waiting: asyncio.Queue[tuple[Pixels, asyncio.Future[Any]]] = asyncio.Queue()
        self.batches = self.images = 0

    async def probabilities(self, pixels: Pixels) -> Any:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((pixels, answer))
        return await answer

    async def run(self) -> None:
        with ThreadPoolExecutor(1) as thread:
            while True:
                batch = [await self._waiting.get()]
                while not self._waiting.empty() and len(batch) < self._predictor.network.batch_size:
                    batch.append(self._waiting.get_nowait())
                work = thread.submit(self._predictor.probabilities, [pixels for pixels, _ in batch])
                await asyncio.wait([asyncio.wrap_future(work)])
                self.batches, self.images = self.batches + 1, self.images + len(batch)
                for row, (_, answer) in enumerate(batch):
                    if answer.cancelled():
                        continue
                    if error := work.exception():
                        answer.set_exception(error)
                    else:
                        answer.set_result(work.result()[row])


def _takes(field: str, schema: dict[str, Any]) -> dict[str, Any]:
    form = {"schema": {"type": "object", "properties": {field: schema}, "required": [field]}}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": form, "image/*": {"schema": _FILE}}}}


def make_app(predictor: Predictor) -> FastAPI:
    batcher, decoders = Batcher(predictor), ThreadPoolExecutor(usable_cores())
    rule = predictor.network.info.preprocessing.rule

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(batcher.run())
        yield
        task.cancel()

    limits = (
        f"{MAX_IMAGES} images and {MAX_REQUEST_BYTES // 2**20} MiB per request, "
        f"and {MAX_UPLOAD_PIXELS // 10**6} megapixels per image"
    )
    app = FastAPI(
        title="vision-cli",
        version=version("vision-cli-framework"),
        description=f"Limits: {limits}.",
        lifespan=lifespan,
        redoc_url=None,
    )
    app.state.policy = "frame-ancestors 'none'"

    async def answers(files: list[tuple[str, bytes]], top_k: int, min_confidence: float) -> list[dict[str, Any]]:
        loop = asyncio.get_running_loop()
        images = await asyncio.gather(*(loop.run_in_executor(decoders, pixels_of, *file, rule) for file in files))
        rows = await asyncio.gather(*map(batcher.probabilities, images))
        found = [predictor.read(name, row, top_k, min_confidence) for (name, _), row in zip(files, rows, strict=True)]
        for prediction in found:
            if prediction.error:
                raise HTTPException(422, f"{prediction.path}: {prediction.error}")
        return [prediction.as_dict() for prediction in found]

    @app.post("/predict", response_model=Answer, openapi_extra=_takes("file", _FILE))
    async def predict(request: Request, top_k: TopK = 3, min_confidence: MinConfidence = 0) -> Any:
        """Label one image, sent as a form's file or as the body itself."""
        if len(files := await uploaded(request)) > 1:
            raise HTTPException(400, f"{len(files)} images were sent. Send several to /predict/batch.")
        return (await answers(files, top_k, min_confidence))[0]

    @app.post(
        "/predict/batch", response_model=list[Answer], openapi_extra=_takes("files", {"type": "array", "items": _FILE})
    )
    async def predict_batch(request: Request, top_k: TopK = 3, min_confidence: MinConfidence = 0) -> Any:
        """Label several images, in the order sent. One bad image fails the request, and is named."""
        return await answers(await uploaded(request), top_k, min_confidence)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded. It needs no token."""
        return {"status": "ok"}

    @app.get("/")
    async def model() -> dict[str, Any]:
        """The model, and how much it has served."""
        about = {
            "plugin": predictor.network.info.plugin,
            "classes": predictor.classes,
            "size": rule.size,
        }
        return about | {"images": batcher.images, "batches": batcher.batches, "docs": "/docs"}

    return app
