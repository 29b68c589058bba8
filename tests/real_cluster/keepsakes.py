"""Records, keys and votes, for an upgrade or a restore to keep. 0.1.0 has all these routes."""

import json

import requests

from tests.real_cluster.installation import HELLO, SHORT, until

LIVE = ("first", "second")
_IN_THE_GATEWAY = "exec deploy/modelyard-gateway -- modelyard"


class Keepsakes:
    """Two models that serve and one that is torn down, a good key and a revoked one, and votes."""

    def __init__(self, yard):
        self._yard = yard
        self.key = yard.kubectl(f"{_IN_THE_GATEWAY} keys create alice").strip()
        self._revoked = yard.kubectl(f"{_IN_THE_GATEWAY} keys create bob").strip()
        yard.kubectl(f"{_IN_THE_GATEWAY} keys revoke bob")
        for name, repo in (("first", "first"), ("second", "second"), ("gone", "first")):
            submission = {"submission_id": name, "model_repo": f"tiny/{repo}"}
            submission["generation_params"] = SHORT
            yard.http("/models/submit", submission, self.key)
        yard.http("/models/gone/teardown", {}, self.key)
        for name, status in (("first", "deployed"), ("second", "deployed"), ("gone", "torndown")):
            assert until(lambda name=name: self._settled(name))["status"] == status
        for winner in ("model_a", "model_b", "model_a", "tie"):
            self._vote(winner)
        self.records = {name: self._rated(name) for name in LIVE} | {"gone": yard.record("gone")}
        self._keys = json.loads(yard.kubectl(f"{_IN_THE_GATEWAY} keys list --json"))
        self._votes = self._all_votes()
        self._texts = [yard.greedy(name) for name in LIVE]
        assert (len(self._keys), len(self._votes), len(set(self._texts))) == (2, 4, 2)

    def assert_whole(self, *, but=()):
        """Every value is as it was, except for those fields of a record. New fields may join."""
        yard = self._yard
        for name, before in self.records.items():
            kept = {field: value for field, value in before.items() if field not in but}
            assert _as_far_as(kept, yard.record(name)) == kept
        assert _as_far_as(self._keys, yard.cli("keys", "list")) == self._keys
        assert _as_far_as(self._votes, self._all_votes()) == self._votes
        assert [yard.greedy(name) for name in LIVE] == self._texts

        assert set(yard.http("/models/", key=self.key).json()) == set(self.records)
        headers = {"Authorization": f"Bearer {self._revoked}"}
        assert requests.get(f"{yard.url}/me", headers=headers, timeout=60).status_code == 401
        self._vote("model_b")
        until(lambda: all(yard.record(name)["num_battles"] == 5 for name in LIVE))

    def _settled(self, name):
        record = self._yard.record(name)
        return record["stage"] is None and record

    def _rated(self, name):
        until(lambda: self._yard.record(name)["num_battles"] == 4)
        return self._yard.record(name)

    def _vote(self, winner):
        battle = self._yard.http("/battles", HELLO, self.key).json()
        self._yard.http(f"/battles/{battle['battle_id']}/vote", {"winner": winner}, self.key)

    def _all_votes(self):
        return [json.loads(line) for line in self._yard.http("/votes").text.splitlines()]


def _as_far_as(old, new):
    """`new`, without the fields that `old` does not have."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {field: _as_far_as(old[field], new[field]) for field in old if field in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(_as_far_as, old, new))
    return new
