# Empties the bookies that this change removes. If it fails, Helm changes nothing.
if ! look; then
  # A first sync by Argo CD comes here, and so does an upgrade that mends broken brokers.
  is_absent "$BOOKIES-$REPLICAS.$BOOKIES.$NAMESPACE.svc" || fail "no broker answers, so no bookie can be removed"
  echo "No broker answers, but no bookie is being removed."
  exit
fi
departing=$(those '!stays')
[ -n "$departing" ] || exit 0

unfit=$(those 'stays && state != "writable"')
[ -z "$unfit" ] || fail "these bookies would stay, and are not writable:" $unfit
if [ "$PLACEMENT" = zones ]; then
  # Volumes tie pods to their zones, and the scheduler would not start one again in a zone that has too many.
  echo "$list" | awk -v replicas="$REPLICAS" '
    { left[$5] += $2 < replicas + 0 }
    END { for (a in left) for (b in left) if (left[a] > left[b] + 1) exit 1 }' ||
    fail "the bookies that would stay are not spread evenly over the zones; see geminga bookies list"
fi

# All are marked first, so that no copy moves to a bookie that leaves as well.
marked=
for id in $(those '!stays && state !~ /^decommission/'); do
  if ! geminga bookies decommission "$id" --no-wait; then
    for other in $marked; do geminga bookies recommission "$other"; done
    fail "bookie $id cannot be removed"
  fi
  marked="$marked $id"
done
for id in $departing; do
  geminga bookies decommission "$id"
done
