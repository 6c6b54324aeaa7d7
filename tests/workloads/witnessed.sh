# shellcheck shell=sh
# A SETUP for shell.sh. For as long as the actor is live and may reach out, it answers each ticket that
# comes from $WITNESS with its name and generation.
cat >/dev/shm/answer <<'ANSWER'
while read -r -t 2 ticket; do
    read -r name </.hibernal/actor/name
    read -r generation </.hibernal/actor/generation
    echo "$ticket $generation $name"
done
ANSWER
while :; do
    busybox nc "${WITNESS%:*}" "${WITNESS#*:}" -e sh /dev/shm/answer 2>/dev/null
    sleep 0.2
done &
