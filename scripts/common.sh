# Shared by the scripts beside it.

fail() {
  echo "error: $*" >&2
  exit 1
}

apt_get() { # what it is needed for, then its arguments
  command -v apt-get >/dev/null || fail "$1 is missing; install it, and run this again"
  shift
  local as_root=
  [ "$(id -u)" = 0 ] || as_root=sudo
  $as_root apt-get update -qq
  [ "$1" != download ] || as_root=
  $as_root apt-get -y -qq --no-install-recommends "$@"
}

require() { # a command, and the Debian package that has it
  command -v "$1" >/dev/null || apt_get "$1" install "$2"
}
