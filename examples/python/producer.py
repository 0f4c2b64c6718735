#!/usr/bin/env python3
"""Publishes each line of JSON on stdin to the topic `vitals`, once, even if the node restarts or an answer is lost."""

import json
import sys
import uuid

from api import request


def main() -> None:
    request("PUT", "services/oximeter", json.dumps({"topics": ["vitals"]}))

    # Each reading of each run has its own key. Retries reuse the key, so the node accepts the reading once.
    run = uuid.uuid4().hex
    for number, reading in enumerate(sys.stdin, start=1):
        if reading.strip():
            headers = {"Content-Type": "application/x-ndjson", "Idempotency-Key": f"{run}-{number}"}
            request("POST", "services/oximeter/items?numbered=true", reading, headers)


if __name__ == "__main__":
    main()
