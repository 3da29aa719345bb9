from warmlane_engine.loop.core_lock import Neighbours


def test_cores_are_idle_only_while_no_engine_on_them_has_live_work(tmp_path):
    ours, theirs = Neighbours(), Neighbours()
    for engine in ours, theirs:
        engine.meet_at(str(tmp_path / "lock"))
    assert ours.all_idle(busy=False)
    assert not theirs.all_idle(busy=True)
    assert not ours.all_idle(busy=False)
    assert theirs.all_idle(busy=False) and ours.all_idle(busy=False)

    theirs.all_idle(busy=True)
    ours.meet_at("")
    assert ours.all_idle(busy=False)
    theirs.meet_at("")
