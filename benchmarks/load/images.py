"""Chat messages that hold an image."""

import base64
import io
import random
from typing import Any

from PIL import Image

_TILES = 16


def image_message(side: int, seed: int) -> dict[str, Any]:
    """A square of random tiles. Each seed gives another, so that no cache holds it."""
    tiles = Image.frombytes("RGB", (_TILES, _TILES), random.Random(seed).randbytes(3 * _TILES**2))
    file = io.BytesIO()
    tiles.resize((side, side), Image.Resampling.NEAREST).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return {"role": "user", "content": parts}
