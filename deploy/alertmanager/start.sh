#!/bin/sh
# start.sh ALERTMANAGER --config.file=FILE [FLAG...]: runs it with the receivers that have a URL.
#
# Alertmanager reads no variables. Its `url_file` would not do either: a receiver whose file is
# missing fails at every alert, and a private file is hidden from the container's user.
set -eu
say() { echo "start.sh: $*" >&2; }

program=$1
shift
for flag; do
  shift
  case $flag in
    --config.file=*) config=$(realpath "${flag#*=}") ;;
    *) set -- "$@" "$flag" ;;
  esac
done
: "${config:?give --config.file=FILE}"

for name in PAGE_SLACK_URL PAGE_WEBHOOK_URL TICKET_SLACK_URL TICKET_WEBHOOK_URL; do
  eval "url=\${$name:-}"
  case $url in
    '') continue ;;
    *[[:space:]]*) ;;
    http://?* | https://?*)
      grep -q "^ *# .*url: $name" "$config" || say "$name is not used: $config has no line for it"
      continue
      ;;
  esac
  say "$name must be one URL that begins with https:// or http://"
  exit 2
done

if [ -z "${TICKET_SLACK_URL:-}${TICKET_WEBHOOK_URL:-}" ]; then
  export TICKET_SLACK_URL="${PAGE_SLACK_URL:-}" TICKET_WEBHOOK_URL="${PAGE_WEBHOOK_URL:-}"
fi

# The copy gets the same neighbours, since a relative path in it starts from its own folder.
folder=$(mktemp -d)
ln -s "${config%/*}"/* "$folder"
copy=$folder/${config##*/}
rm "$copy"
awk -v quote="'" '
  /^ *# .*url: / && match($0, /(PAGE|TICKET)_(SLACK|WEBHOOK)_URL/) {
    url = ENVIRON[substr($0, RSTART, RLENGTH)]
    if (url != "") {
      gsub(quote, quote quote, url)
      $0 = substr($0, 1, RSTART - 1) quote url quote substr($0, RSTART + RLENGTH)
      sub(/# /, "")
    }
  }
  { print }
' "$config" >"$copy"

if ! grep -q '^[^#]*_configs:' "$copy"; then
  say "nobody will be told of an alert: set PAGE_SLACK_URL or PAGE_WEBHOOK_URL in deploy/.env"
fi
exec "$program" "--config.file=$copy" "$@"
