from warmlane_engine.loop.core_lock import CoreLock


def test_cores_are_idle_only_while_no_engine_on_them_has_live_work(tmp_path):
    ours, theirs = CoreLock(), CoreLock()
    for engine in ours, theirs:
        engine.use(str(tmp_path / "lock"))
    assert ours.all_idle(busy=False)
    assert not theirs.all_idle(busy=True)
    assert not ours.all_idle(busy=False)
    assert theirs.all_idle(busy=False) and ours.all_idle(busy=False)

    theirs.all_idle(busy=True)
    ours.use("")
    assert ours.all_idle(busy=False)
    theirs.use("")
