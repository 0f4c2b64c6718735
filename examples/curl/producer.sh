#!/usr/bin/env bash
# Publishes each line of JSON on stdin to the topic `vitals`, once, even if the node restarts or an answer is lost.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/api.sh"

request PUT services/oximeter '{"topics":["vitals"]}'

# Each reading of each run has its own key. Retries reuse the key, so the node accepts the reading once.
run=$SRANDOM$SRANDOM number=0
while read -r reading || [[ $reading ]]; do
    [[ $reading ]] || continue
    request POST 'services/oximeter/items?numbered=true' "$reading" \
        --header 'Content-Type: application/x-ndjson' --header "Idempotency-Key: $run-$((++number))"
done
