from vllm_supervisor.daemon.settings import WatchedPolicy
from vllm_supervisor.policy.loading import load_policy


def test_a_file_that_is_extended_is_watched_and_the_last_good_whole_is_kept(tmp_path):
    top, base = tmp_path / "policy.yaml", tmp_path / "parts" / "base.yaml"
    base.parent.mkdir()
    top.write_text("{version: 1, extends: parts/base.yaml, hangs: {shm-timeout: null}}")
    base.write_text(
        "{version: 1, probes: {interval: 3s}, hooks: {a: {events: verdict, command: [echo, 'null', é]}}}"
    )
    good, watched = load_policy(str(top)), WatchedPolicy(top, tmp_path / "kept.yaml")
    watched.save_if_valid()
    assert [watched.has_changed() for _ in range(2)] == [False, False]

    for change in (base.unlink, lambda: base.write_text("{version: 1, probes: {intervall: 4s}}")):
        change()
        assert [watched.has_changed() for _ in range(3)] == [False, True, False]
        watched.save_if_valid()
    kept = load_policy(str(watched.last_good))
    assert (kept.probes, kept.hooks, kept.remedies.keys()) == (
        good.probes,
        good.hooks,
        good.remedies.keys(),
    )
    assert list(kept.hangs) == list(good.hangs)
    assert list(kept.signatures) == list(good.signatures)
