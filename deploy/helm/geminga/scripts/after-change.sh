# Makes the cluster's list of bookies match the pods.
is_settled() {
  look || return
  stranded=$(those '!stays && state !~ /^decommission/')
  [ -z "$stranded" ] || fail "these bookies have no pod, and may hold data; raise bookies.replicas again:" $stranded
  [ "$(those stays | wc -l)" -ge "$REPLICAS" ] && [ -z "$(those '!stays && up')" ]
}
echo "Waiting for $REPLICAS bookies to join, and for any others to stop."
until is_settled; do sleep 1; done

# A kept volume remembers that its bookie was leaving.
for id in $(those 'stays && state ~ /^decommission/'); do
  geminga bookies recommission "$id"
done
# Otherwise deletions, restores and a new format would wait for them.
for id in $(those '!stays'); do
  geminga bookies retire "$id"
done
