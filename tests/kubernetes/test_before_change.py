"""The hook that empties bookies, in states that are slow to bring about. Scripts stand in for geminga and getent."""

import json
import subprocess

import pytest

from release import CHART

SCRIPT = "".join((CHART / f"scripts/{name}.sh").read_text() for name in ("names", "bookies", "before-change"))
DNS = "kubernetes.default.svc"
FOURTH = "g-bookie-3.g-bookie.main.svc"


def bookie(ordinal, rack, state="writable", suffix=""):
    address = f"g-bookie-{ordinal}.g-bookie.main.svc:3181"
    return {"id": f"g-bookie-{ordinal}{suffix}", "address": address, "rack": rack, "state": state, "is_up": True}


@pytest.fixture
def change_to_three(tmp_path):
    def change(bookies, names=()):
        """Returns the hook's complaint, if it fails, and the orders that it gave."""
        if bookies:
            (tmp_path / "list").write_text(json.dumps(bookies, indent=2))
        (tmp_path / "names").write_text("\n".join(names))
        (tmp_path / "orders").touch()
        programs = {
            "geminga": 'if [ "$2" = list ]; then cat list; else echo "$2 $3" >>orders; fi',
            "getent": 'grep -qxF "$2" names',
        }
        for name, text in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / name).chmod(0o755)
        env = {"BOOKIES": "g-bookie", "NAMESPACE": "main", "REPLICAS": "3", "PLACEMENT": "zones"}
        env["PATH"] = f"{tmp_path}:/usr/bin:/bin"
        done = subprocess.run(["sh", "-c", SCRIPT], cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
        return done.stderr if done.returncode else None, set((tmp_path / "orders").read_text().splitlines())

    return change


def test_a_bookie_is_known_by_its_pod_and_not_by_its_id(change_to_three):
    staying = [bookie(0, "a"), bookie(1, "b", "replaced"), bookie(1, "b", suffix="-4"), bookie(2, "c")]
    departing = [bookie(3, "a", "replaced"), bookie(3, "a", suffix="-2"), bookie(10, "b")]
    assert change_to_three(staying + departing) == (None, {"decommission g-bookie-3-2", "decommission g-bookie-10"})


def test_a_bookie_that_is_down_blocks_no_change_that_removes_none(change_to_three):
    assert change_to_three([bookie(0, "a", "lost"), bookie(1, "b"), bookie(2, "c")]) == (None, set())


@pytest.mark.parametrize("state", ["down", "full", "decommissioning"])
def test_those_that_stay_must_be_writable(change_to_three, state):
    complaint, orders = change_to_three([bookie(0, "a", state), bookie(1, "b"), bookie(2, "c"), bookie(3, "a")])
    assert "not writable: g-bookie-0" in complaint
    assert not orders


def test_those_that_stay_must_cover_the_zones(change_to_three):
    complaint, orders = change_to_three([bookie(0, "a"), bookie(1, "a"), bookie(2, "b"), bookie(3, "c")])
    assert "not spread evenly" in complaint
    assert not orders


def test_without_brokers_a_change_passes_only_if_dns_shows_that_it_removes_no_bookie(change_to_three):
    assert change_to_three(None, [DNS]) == (None, set())
    assert "no broker answers" in change_to_three(None, [DNS, FOURTH])[0]
    assert "no broker answers" in change_to_three(None, [])[0]
