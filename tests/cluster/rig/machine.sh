#!/bin/sh
# Usage: machine.sh DIRECTORY KUBELET_COMMAND...
#
# The first process of a Kubernetes node's own mount, PID, cgroup, IPC and UTS namespaces. It hides or
# write-protects what containerd and the kubelet would change on the host, and then runs them.
set -eu
directory=$1
shift

for path in /run /var/log /var/lib; do mount -t tmpfs machine "$path"; done

# The kubelet writes these unless they hold its values already, so it is shown files that do.
mount --bind --read-only /proc/sys /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind --read-only "$file" "/proc/sys/${setting%=*}"
done

# Mounted afresh, each hierarchy shows only this namespace's part.
hierarchies=$(grep -E '^[^ ]+ /sys/fs/cgroup[^ ]* cgroup2? ' /proc/mounts)
echo "$hierarchies" | while read -r _ path type options _; do
    # A user namespace can only cover what it inherited.
    umount --lazy "$path" 2>/dev/null || mount -t tmpfs cover "$path"
    mount -t "$type" -o "$(echo "$options" | sed 's/,release_agent=[^,]*//')" cgroup "$path"
done
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    # Version 2 passes controllers down only from a cgroup that holds no process.
    mkdir /sys/fs/cgroup/init
    echo 1 >/sys/fs/cgroup/init/cgroup.procs
    sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
fi
mount --make-rshared /

containerd --config "$directory/containerd.toml" >"$directory/containerd.log" 2>&1 &
# It waits for containerd's socket by itself.
ctr --namespace k8s.io images import "$directory/images.tar"
"$@" &
wait
