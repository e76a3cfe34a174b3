"""No failure of a storage call loses work. See faults.py; CI takes a sample of its trials."""

import json

import pytest
from forks import run_forked
from support import ROOT


@pytest.mark.parametrize(
    ("store", "sample"),
    [("disk", 12), ("s3", 3), *(pytest.param(store, 0, marks=pytest.mark.slow) for store in ("disk", "s3"))],
)
def test_after_any_failed_call_the_last_good_work_is_whole_and_the_same_command_finishes(
    store, sample, request, tmp_path
):
    root = request.getfixturevalue("s3") if store == "s3" else tmp_path
    (done,) = run_forked([ROOT / "tests/faults.py", root, 0, sample])
    assert done.returncode == 0, done.stderr
    trials = [json.loads(line) for line in done.stdout.splitlines()]
    assert {trial["stage"] for trial in trials} == {"prepare", "train", "resume", "export"}
    assert [trial for trial in trials if "failure" in trial] == []
    assert any(trial["status"] for trial in trials), "no fault has struck"
    # A failure that passes at once ends no job. Only a failed fsync of a part cannot be tried again.
    passing = [trial for trial in trials if not trial["fault"][2] and trial["fault"][0] != "full disk"]
    assert [trial for trial in passing if trial["status"] and not trial["struck"].startswith("fsync /shards/")] == []
