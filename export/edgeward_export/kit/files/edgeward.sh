#!/bin/sh
# Installed as /usr/local/bin/edgeward. Under sudo, a command runs with this board's settings and passwords.
set -e
python=/opt/edgeward/current/bin/python
case ${1-} in
  run) role=gateway ;;
  send) role=sensor ;;
  *) role=operator ;;
esac
if [ ! -r "/etc/edgeward/board/$role.env" ]; then
  exec "$python" -I -m edgeward "$@"
fi

set -a
# shellcheck source=/dev/null
. "/etc/edgeward/board/$role.env"
case ${1-} in
  bench | convert | demo | deploy | detect | eval | keygen | learn | send | simulate)
    exec "$python" -I -m edgeward "$@" # these read the operator's own files
    ;;
esac
# Other commands may write to the gateway's state, which must remain owned by the gateway's user.
export STATE_DIRECTORY=/var/lib/edgeward EDGEWARD_CACHE_DIR=/var/cache/edgeward HOME=/var/cache/edgeward
exec setpriv --reuid edgeward --regid edgeward --init-groups "$python" -I -m edgeward "$@"
