#!/usr/bin/env bash
# Prints the readings on the topic `vitals`, and notices to stderr. A new run resumes where the last one stopped.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/api.sh"

hcdl='<circuit from="start"><consumer><producer topic="vitals" wait="true"/></consumer></circuit>'

use() {
    local line=$1 log=$2
    if pick "$line" --exit-status 'has("notice")' >/dev/null; then
        printf '%s\n' "$line" >&2
    else
        printf '%s\n' "$line"
    fi
    # Acknowledge after printing, so that a crash can repeat the line but cannot lose it.
    request POST circuits/ward/ack "$(pick "$line" '{offset}')" --header "Hourglass-Log: $log"
}

request PUT circuits/ward "$hcdl" --header 'Content-Type: application/xml'
while true; do
    follow circuits/ward/items use
done
