#!/usr/bin/env python3
"""Prints the readings on the topic `vitals`, and notices to stderr. A new run resumes where the last one stopped."""

import json
import sys

from api import follow, request

HCDL = '<circuit from="start"><consumer><producer topic="vitals" wait="true"/></consumer></circuit>'


def main() -> None:
    request("PUT", "circuits/ward", HCDL, {"Content-Type": "application/xml"})
    while True:
        for lines in follow("circuits/ward/items"):
            for line in lines:
                print(line.text, file=sys.stderr if "notice" in line.fields else sys.stdout, flush=True)
            # Acknowledge after printing, so that a crash can repeat lines but cannot lose any.
            ack = json.dumps({"offset": lines[-1].fields["offset"]})
            request("POST", "circuits/ward/ack", ack, {"Hourglass-Log": lines[-1].log})


if __name__ == "__main__":
    main()
