# shellcheck shell=bash
# What the examples share: a request that is repeated until it is answered, and a stream of lines.

api=${HOURGLASS_API:-127.0.0.1:16801}

# call PATH [CURL ARGUMENTS]: replaces the shell with curl, so run it in a subshell.
call() {
    # The token goes through a pipe, since other users can see a command line.
    exec curl --disable --silent --show-error --noproxy '*' "${api%/}/v1/$1" "${@:2}" \
        --header @<(printf %s "${HOURGLASS_TOKEN:+Authorization: Bearer $HOURGLASS_TOKEN}")
}

# pause_or_exit STATUS BODY: pauses if the node is down (000), not ready or full, and exits on any other error.
pause_or_exit() {
    [[ $1 == @(000|502|503|504|507) ]] || { echo "refused: $2" >&2; exit 1; }
    echo "trying again: ${2:-no answer}" >&2
    sleep 0.25
}

# request METHOD PATH BODY [CURL ARGUMENTS]: sets $answer. The request is retried, so it must be idempotent.
request() {
    local status
    while true; do
        answer=$(call "$2" --request "$1" --max-time 60 --write-out '%{http_code}' --data-binary @- "${@:4}" <<<"$3") ||
            answer=000
        status=${answer: -3} answer=${answer%???}
        [[ $status != 2?? ]] || return 0
        pause_or_exit "$status" "$answer"
    done
}

# follow PATH HANDLER: runs `HANDLER LINE LOG` for each whole line, until the stream ends or breaks.
follow() {
    local stream status name value log line
    exec {stream}< <(call "$1" --no-buffer --include)
    # A read that was left open would go on renewing the lease.
    reader=$!
    trap 'kill "$reader" 2>/dev/null' EXIT
    read -r -u "$stream" _ status _ || status=000
    while IFS=$' \r' read -r -u "$stream" name value && [[ $name ]]; do
        [[ ${name,,} != hourglass-log: ]] || log=$value
    done
    while [[ $status == 200 ]] && read -r -u "$stream" line; do
        [[ -z $line ]] || "$2" "$line" "$log"
    done
    [[ $status != 200 ]] || status=000
    pause_or_exit "$status" "$(cat <&"$stream")"
    exec {stream}<&-
    trap - EXIT
}

# pick LINE [JQ ARGUMENTS]: runs jq. Surrogates are masked, because jq refuses a line that has an unpaired one.
pick() {
    jq --compact-output "${@:2}" <<<"${1//\\u[dD][89abAB]/\\u00}"
}
