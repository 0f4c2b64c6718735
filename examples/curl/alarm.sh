#!/usr/bin/env bash
# An operator that raises one alarm each time a patient's oxygen falls under 90%, not one for every low reading.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/api.sh"

# Turns an input line into a commit. The state is the [patient, circuit] pairs whose oxygen is low.
# shellcheck disable=SC2016 # The variables are jq's.
step='
    . as $line
    | [.data | objects | .spo2 | numbers][0] as $spo2
    | reduce (select($spo2) | .circuits[]) as $circuit (
        {offset, state: $low, outputs: []};
        [$line.producer, $circuit] as $patient
        | if $spo2 >= 90 then .state -= [$patient]
          elif any(.state[]; . == $patient) then .
          else .state += [$patient]
            | .outputs += [{data: {patient: $line.producer, spo2: $spo2}, circuits: [$circuit], time: $line.time}]
          end)'

consume() {
    local line=$1 log=$2 commit
    pick "$line" 'select(has("notice"))' >&2
    commit=$(pick "$line" --argjson low "$low" "$step")
    # Position, outputs and state are committed together, so a crash neither repeats nor skips an alarm.
    request POST services/alarm/commit "$commit" --header "Hourglass-Log: $log"
    low=$(jq --compact-output .state <<<"$commit")
}

while true; do
    request PUT services/alarm '{"topics":["alarms"],"role":"operator"}'
    low=$(jq --compact-output '.state // []' <<<"$answer")
    follow "services/alarm/input?after=$(jq .offset <<<"$answer")" consume
done
