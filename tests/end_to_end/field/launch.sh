#!/bin/sh
# Runs `hourglass node` once the file given as --setup has set $hourglass, and any limits or further flags.
for flag; do
    shift
    case $flag in
    --setup=*) setup=${flag#--setup=} ;;
    *) set -- "$@" "$flag" ;;
    esac
done
set -e
echo $$ >"$setup.pid"
. "$setup"
exec "$hourglass" "$@"
