#!/usr/bin/env python3
"""An operator that raises one alarm each time a patient's oxygen falls under 90%, not one for every low reading."""

import json
import math
import sys
from typing import Any

from api import follow, request


def consume(low: set[tuple[str, str]], item: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the alarms that an item raises, and updates the (patient, circuit) pairs whose oxygen is low."""
    spo2: Any = item["data"].get("spo2") if isinstance(item["data"], dict) else None
    if type(spo2) not in (int, float) or abs(spo2) == math.inf:
        return []
    alarms = []
    for circuit in item["circuits"]:
        patient = (item["producer"], circuit)
        if spo2 >= 90:
            low.discard(patient)
        elif patient not in low:
            low.add(patient)
            alarm = {"patient": item["producer"], "spo2": spo2}
            alarms.append({"data": alarm, "circuits": [circuit], "time": item["time"]})
    return alarms


def main() -> None:
    while True:
        saved = request("PUT", "services/alarm", json.dumps({"topics": ["alarms"], "role": "operator"}))
        low = {(producer, circuit) for producer, circuit in saved["state"] or []}
        for lines in follow(f"services/alarm/input?after={saved['offset']}"):
            for line in lines:
                if "notice" in line.fields:
                    print(line.text, file=sys.stderr)
                outputs = consume(low, line.fields) if "data" in line.fields else []
                # Position, outputs and state are committed together, so a crash neither repeats nor skips an alarm.
                commit = {"offset": line.fields["offset"], "outputs": outputs, "state": sorted(low)}
                request("POST", "services/alarm/commit", json.dumps(commit), {"Hourglass-Log": line.log})


if __name__ == "__main__":
    main()
