# Whether DNS works, and says that there is no such name.
is_absent() {
  getent hosts kubernetes.default.svc >/dev/null && ! getent hosts "$1" >/dev/null
}
