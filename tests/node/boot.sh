#!/bin/sh
# What systemd would do on a node. It cannot run here, since it must write to the cgroups.
set -eu
hostname "$1"
printf '127.0.0.1 localhost\n::1 localhost\n%s %s\n' "$2" "$1" > /etc/hosts
: > /etc/resolv.conf
tr -d - < /proc/sys/kernel/random/uuid > /etc/machine-id
# These sysctls belong to the node's own network namespace, and a pod's network needs them.
mount -t proc proc /mnt
mount --bind /mnt/sys/net /proc/sys/net
umount /mnt
# These are the whole machine's, and must not change. The kubelet gets ordinary files to write to instead.
for name in kernel/panic kernel/panic_on_oops kernel/keys/root_maxbytes kernel/keys/root_maxkeys \
        vm/overcommit_memory vm/panic_on_oom; do
    copy=$(mktemp -p /run)
    cat /proc/sys/$name > "$copy"
    mount --bind "$copy" /proc/sys/$name
done

# runc, told to do without cgroups.
cat > /usr/local/sbin/runc <<'END'
#!/bin/sh
previous=
for word; do
    if [ "$previous" = --bundle ]; then
        config=$(jq 'del(.linux.cgroupsPath, .linux.resources)' "$word/config.json")
        printf %s "$config" > "$word/config.json"
    fi
    previous=$word
done
exec /usr/sbin/runc --rootless=true "$@"
END
chmod +x /usr/local/sbin/runc

cat > /etc/containerd/config.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
sandbox_image = "example.test/pause:node"
cni.bin_dir = "/usr/lib/cni"
END
mkdir -p /etc/cni/net.d
cat > /etc/cni/net.d/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [
    {"type": "ptp", "ipam": {"type": "host-local", "subnet": "$3", "routes": [{"dst": "0.0.0.0/0"}]}}
]}
END
containerd > /var/log/containerd.log 2>&1 &

# kubeadm's unit restarts the kubelet in the same way, until kubeadm has written its settings.
touch /run/booted
while sleep 0.5; do
    [ -f /var/lib/kubelet/config.yaml ] && . /var/lib/kubelet/kubeadm-flags.env || continue
    kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \
        --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS \
        >> /var/log/kubelet.log 2>&1 || true
done
