"""What the launcher says about resuming from a failed job's last commit."""

from roundel_launcher.driver.elastic.last_commit import LastCommit


def test_a_relative_commit_folder_is_not_named_as_if_it_were_the_launchers(monkeypatch):
    monkeypatch.chdir("/")
    monkeypatch.setenv("ROUNDEL_COMMIT_DIR", "commits")
    (last := LastCommit()).note_lost_host("node2")
    assert last.lines()[0].endswith("--resume commits (relative to the workers' directory)")
