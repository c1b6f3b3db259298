"""Images that arrive over HTTP."""

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile

from vision_cli.data import decode

MAX_IMAGES = 64
MAX_UPLOAD_PIXELS = 120_000_000


async def uploaded(request: Request) -> list[tuple[str, bytes]]:
    """The name and bytes of each file of a form, under whatever field, or of a body that is itself an image."""
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        files = [("image", body)] if (body := await request.body()) else []
    else:
        async with request.form(max_files=MAX_IMAGES, max_fields=16) as form:
            parts = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
            files = [(part.filename or "image", await part.read()) for part in parts]
    if not files:
        raise HTTPException(400, "No image was sent. Try: curl -F file=@photo.jpg URL")
    return files


def pixels_of(name: str, data: bytes, rule: decode.DecodeRule) -> decode.Pixels:
    try:
        return decode.decode(data, rule, MAX_UPLOAD_PIXELS)
    except decode.Unreadable as error:
        raise HTTPException(422, f"{name}: {error}") from None
