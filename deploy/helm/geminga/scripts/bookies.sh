set -eu

fail() {
  echo "error: $*" >&2
  exit 1
}

# Sets $list to a line for each bookie that has a pod of this release: ID ORDINAL STATE IS_UP RACK.
# The address gives the ordinal, since a bookie on a new volume has a new id.
look() {
  json=$(timeout 120 geminga bookies list --json) || return
  list=$(echo "$json" | awk -F '"' -v prefix="$BOOKIES-" '
    $2 ~ /^(id|address|rack|state)$/ { field[$2] = $4 }
    $2 == "is_up" { up = $3 ~ /true/ ? "up" : "down" }
    /^  }/ && index(field["address"], prefix) == 1 && field["state"] !~ /^(retired|replaced)$/ {
      print field["id"], int(substr(field["address"], length(prefix) + 1)), field["state"], up, field["rack"]
    }')
}

# The ids of the bookies that meet an awk condition.
those() {
  echo "$list" | awk -v replicas="$REPLICAS" "
    NF { stays = \$2 < replicas + 0; state = \$3; up = \$4 == \"up\"; if ($1) print \$1 }"
}
