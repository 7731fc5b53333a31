#!/usr/bin/env bash
# key-login.sh ROOT USER KEY...: disables the password of USER in the image at ROOT, and authorises each SSH KEY.
set -euo pipefail
root=$1
user=$2
shift 2

sed -i -E "s/^($user):[^:]*:/\1:*:/" "$root/etc/shadow"
rm -f "$root/etc/shadow-" # useradd's backup, which still has the password hash

IFS=: read -r _ _ uid gid _ home _ < <(grep "^$user:" "$root/etc/passwd")
install -d -m 700 -o "$uid" -g "$gid" "$root$home/.ssh"
printf '%s\n' "$@" | install -m 600 -o "$uid" -g "$gid" /dev/stdin "$root$home/.ssh/authorized_keys"
echo "$user ALL=(ALL) NOPASSWD: ALL" | install -D -m 440 /dev/stdin "$root/etc/sudoers.d/90-$user"
echo "$user has no password now, whatever was printed above, and logs in with the SSH key."
