#!/bin/sh
# A hook that restarts Ray on this machine. Its arguments are for `ray start`. See docs/config.md.
#
# `ray stop` picks processes by name, on the whole machine: every cluster's, and others with such
# words as monitor.py in their command lines.
set -u
ray=${RAY:-ray}

fail() {
    echo "$1" >&2
    exit 1
}

# Mistakes that can be seen beforehand must not cost a running Ray.
command -v "$ray" >/dev/null || fail "$ray is not found; set RAY to its path"
[ $# -gt 0 ] || fail "give the arguments of ray start, such as --head"
for argument; do
    [ "$argument" != --block ] || fail "with --block, the hook's timeout would end the new Ray"
done
"$ray" start "$@" --help >/dev/null || fail "ray start refuses an option; Ray is left running"

# The server is gone, so there is nothing to end gracefully, and a hung Ray would not.
"$ray" stop --force || echo "ray stop failed; starting all the same" >&2
# Its buffered output would come after its error, and the supervisor quotes the last line.
exec "$ray" start "$@" </dev/null >/dev/null
