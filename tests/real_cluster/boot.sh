#!/bin/sh
# Process 1 of the node: makes its file system and its network, and lives until stdin closes.
set -eu
system=$1 cache=$2 folder=$3 address=$4 services=$5
root=$folder/root

bind() {
    mkdir -p "$1" "$root$2"
    mount --bind "$1" "$root$2"
}

mkdir "$root" "$folder/upper" "$folder/work"
mount -t overlay overlay -o "lowerdir=$system,upperdir=$folder/upper,workdir=$folder/work" "$root"
bind "$cache" "$cache"
bind "$cache/test-cluster/buildah" /var/lib/containers
for place in /var/lib/kubelet /var/log /var/tmp; do
    bind "$folder$place" "$place"
done
# On a disk, each container's end would sync all of it, and the images take minutes to delete.
mkdir -p "$root/var/lib/containerd"
mount -t tmpfs tmpfs "$root/var/lib/containerd"
mount -t tmpfs tmpfs "$root/run"
mount -t tmpfs tmpfs "$root/dev"
mkdir "$root/dev/pts" "$root/dev/shm"
for device in null zero full random urandom tty kmsg; do
    cp -a "/dev/$device" "$root/dev/"
done
ln -s /proc/self/fd "$root/dev/fd"
mount -t proc proc "$root/proc"

# The machine's kernel parameters are read-only here, and the network's are the node's own.
mount -t sysfs -o ro sysfs "$root/sys"
mount --bind "$root/proc/sys/net" "$root/proc/sys/net"
mount --rbind "$root/proc/sys" "$root/proc/sys"
mount -o remount,bind,ro "$root/proc/sys"
# The kubelet does not start unless it reads these values.
for wanted in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p "$root/run")
    echo "${wanted#*=}" > "$file"
    mount --bind "$file" "$root/proc/sys/${wanted%=*}"
done

# Only hierarchies that exist already, since mounting another would make it for the whole machine.
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
else
    mount -t tmpfs tmpfs "$root/sys/fs/cgroup"
    grep ' /sys/fs/cgroup/[^ /]* cgroup ' /proc/mounts | while read -r _ place _ options _; do
        mkdir "$root$place"
        mount -t cgroup -o "$options" cgroup "$root$place"
    done
fi

cd "$root"
pivot_root . mnt
PATH=/usr/sbin:/usr/bin
hash -r
umount --lazy /mnt
mount --make-rshared /

hostname node
echo "127.0.0.1 localhost node" > /etc/hosts
echo "nameserver $address" > /etc/resolv.conf
cat /proc/sys/kernel/random/uuid | tr -d - > /etc/machine-id
update-alternatives --quiet --set iptables /usr/sbin/iptables-legacy
update-alternatives --quiet --set ip6tables /usr/sbin/ip6tables-legacy

# There is no default route, and no link that leaves the namespace.
ip link set lo up
ip link add pods address 02:00:00:00:00:01 type bridge
ip address add "$address/24" dev pods
ip link set pods up
ip route add "$services" dev pods
echo 1 > /proc/sys/net/ipv4/ip_forward
echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables

exec catatonit -- sh -c 'echo booted; exec cat > /dev/null'
