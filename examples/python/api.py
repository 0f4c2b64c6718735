"""What the examples share: a request that is repeated until it is answered, and a stream of lines."""

import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any

SCHEME, _, ADDRESS = (os.environ.get("HOURGLASS_API") or "127.0.0.1:16801").rstrip("/").rpartition("://")
TOKEN = os.environ.get("HOURGLASS_TOKEN")
# The node is down, not ready or full. Retrying any other error would not help.
WORTH_ANOTHER_TRY = {502, 503, 504, 507}
PAUSE_SECONDS = 0.25

# Otherwise one reading with a very long integer would stop every run at the same line.
sys.set_int_max_str_digits(0)


@dataclass(frozen=True)
class Line:
    """A reading, or a notice such as a gap."""

    text: str
    fields: dict[str, Any]
    # Echoed as `Hourglass-Log`, so that a node that was restored from a backup cannot mistake the offset.
    log: str


def request(method: str, path: str, body: str = "", headers: dict[str, str] | None = None) -> dict[str, Any]:
    """Returns the answer. The request is retried, so it must be idempotent."""
    while True:
        try:
            with _send(method, path, body, headers, timeout=60) as response:
                return dict(json.load(response))
        except (OSError, HTTPException) as error:
            _pause(error)


def follow(path: str, headers: dict[str, str] | None = None) -> Iterator[list[Line]]:
    """Yields whole lines, as many at once as have come, until the stream ends or breaks."""
    try:
        with _send("GET", path, "", headers, timeout=None) as response:
            rest = b""
            while chunk := response.read1(1 << 16):
                *whole, rest = (rest + chunk).split(b"\n")
                if texts := [line.decode() for line in whole if line.strip()]:
                    yield [Line(text, json.loads(text), response.headers["Hourglass-Log"]) for text in texts]
        time.sleep(PAUSE_SECONDS)
    except (OSError, HTTPException) as error:
        _pause(error)


def _send(method: str, path: str, body: str, headers: dict[str, str] | None, timeout: float | None) -> HTTPResponse:
    headers = {"Connection": "close", **(headers or {})}
    if TOKEN:
        headers["Authorization"] = f"Bearer {TOKEN}"
    connection = (HTTPSConnection if SCHEME == "https" else HTTPConnection)(ADDRESS, timeout=timeout)
    connection.request(method, f"/v1/{path}", body.encode(), headers)
    response = connection.getresponse()
    if response.status < 300:
        return response
    problem = response.read().decode(errors="replace")
    if response.status in WORTH_ANOTHER_TRY:
        raise ConnectionError(problem)
    sys.exit(f"refused: {problem}")


def _pause(error: Exception) -> None:
    print(f"trying again: {error}", file=sys.stderr)
    time.sleep(PAUSE_SECONDS)
