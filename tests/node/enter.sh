#!/bin/sh
# enter.sh ROOT EMPTY [FOLDER:INSIDE:ro|rw]... -- COMMAND...
#
# Runs COMMAND on a copy of ROOT that lives in memory, and that sees only those folders of this machine.
# Start it with `unshare --mount --pid --fork`, so that its mounts and processes end with COMMAND.
set -eu
[ $$ = 1 ] || { echo "enter.sh must be the first process of new namespaces" >&2; exit 1; }
root=$1 scratch=$2
shift 2

mount -t tmpfs scratch "$scratch"
cd "$scratch"
mkdir upper work root
mount -t overlay root -o "lowerdir=$root,upperdir=upper,workdir=work" root
cd root

# Overlays do not nest, and containers are overlays too.
for folder in dev run tmp var/lib/containerd var/lib/containers var/lib/kubelet; do
    mkdir -p $folder
    mount -t tmpfs -o mode=755 tmpfs $folder
done
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
# The kubelet insists on the kernel's log, which is none of its business here.
ln -s null dev/kmsg
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev

# The kubelet and runc would write to sysctls and cgroups, which are the whole machine's. They may only read.
read_only() {
    mount --bind "$1" "$2"
    mount -o remount,bind,ro "$2"
}
mount -t proc proc proc
read_only proc/sys proc/sys
read_only /sys sys
findmnt --raw --noheadings --output TARGET --submounts /sys/fs/cgroup | while read -r folder; do
    read_only "$folder" ".$folder"
done

while [ "$1" != -- ]; do
    inside=${1#*:}
    mkdir -p ".${inside%:*}"
    mount --bind "${1%%:*}" ".${inside%:*}"
    mount -o "remount,bind,${1##*:}" ".${inside%:*}"
    shift
done
shift

mkdir old
pivot_root . old
cd /
hash -r
umount --lazy /old
mount --make-rshared /
exec "$@"
