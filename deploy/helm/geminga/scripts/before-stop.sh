# Holds a bookie's stop back until the cluster can do without it.
# If no broker gives a verdict for a minute, nothing is being written or repaired, and waiting would not help.
failures=0 shown=
while [ $failures -lt 30 ]; do
  answer=$(timeout 120 geminga bookies can-stop "$POD_NAME" --json 2>&1) && exit
  case $answer in
  *'"can_stop": false'*) failures=0 ;;
  *) failures=$((failures + 1)) ;;
  esac
  # The release has been uninstalled.
  is_absent "$SERVICE" && exit
  # Kubernetes drops a hook's output, so it goes into the bookie's log.
  [ "$answer" = "$shown" ] || echo "Waiting to stop: $(echo "$answer" | tail -n 1)" >>/proc/1/fd/2
  shown=$answer
  sleep 2
done
