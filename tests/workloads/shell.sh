# shellcheck shell=sh
# Usage: sh -c "$(cat shell.sh)" shell SETUP
#
# A shell that is driven over HTTP. It evaluates SETUP, then each script that is POSTed to /cgi-bin/sh
# on $PORT, all in this one process: its variables are the actor's memory, and `exit` ends the workload.
# Descriptor 3 is the container's log. Its own files are in /dev/shm, apart from those under test.
site=/dev/shm/site-${PORT:=80}
mkdir -p "$site/cgi-bin"
mkfifo "$site/queue"
echo ok >"$site/readyz"
cat >"$site/cgi-bin/sh" <<'CGI'
#!/bin/sh
job=$PWD/$$
head -c "$CONTENT_LENGTH" >"$job.script"
mkfifo "$job.status"
# Both ways, so that it does not block: gVisor fails a blocked open with EINTR when it pauses.
exec 5<>"$job.status"
echo "$job" >../queue
read -r status <&5
printf 'Content-Type: text/plain\r\nExit-Status: %s\r\n\r\n' "$status"
cat "$job.output"
rm "$job".*
CGI
chmod +x "$site/cgi-bin/sh"

exec 3>&1 4<>"$site/queue"
eval "$1"
busybox httpd -f -p "$PORT" -h "$site" &
while :; do
    read -r job <&4 || continue
    # `command` keeps a script's error from ending this shell.
    command . "$job.script" >"$job.output" 2>&1
    echo $? >"$job.status"
done
