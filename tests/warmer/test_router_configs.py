from tests.warmer.configs import config_of
from warmlane_common.config.following import fingerprint
from warmlane_warmer.router_configs import RouterConfigs

OLD, NEW = config_of(web="disk", bot="disk"), config_of(bot="disk")


def report(routers, seconds, *configs):
    """One router for each config reports every 2 seconds."""
    for now in seconds[::2]:
        for config in configs:
            routers.record(f"router {id(config)}", fingerprint(config), now)


def test_an_edit_is_accepted_once_the_last_router_that_refused_it_has_gone():
    routers = RouterConfigs(now=0)
    report(routers, range(100), OLD, NEW)
    assert not routers.may_apply(OLD, NEW, now=100) and fingerprint(OLD) in routers.fingerprints
    report(routers, range(100, 112), NEW)
    assert routers.may_apply(OLD, NEW, now=112) and routers.fingerprints == {fingerprint(NEW)}


def test_after_a_silence_the_first_router_to_report_does_not_speak_for_all():
    routers = RouterConfigs(now=0)
    for start in 30, 1000:
        report(routers, range(start, start + 6), NEW)
        assert not routers.may_apply(OLD, NEW, now=start + 6)
        report(routers, range(start + 6, start + 30), OLD, NEW)
        assert not routers.may_apply(OLD, NEW, now=start + 500)


def test_a_warmer_that_no_router_reports_to_applies_their_rule_after_a_minute():
    routers = RouterConfigs(now=0)
    assert not routers.may_apply(OLD, OLD, now=59)
    assert routers.may_apply(OLD, OLD, now=60) and routers.may_apply(OLD, NEW, now=60)
    assert not routers.may_apply(OLD, NEW.model_copy(update={"listen": "[::1]:1"}), now=60)


def test_a_routers_new_config_replaces_its_old_one_at_once():
    routers = RouterConfigs(now=0)
    for now in range(20):
        routers.record("only", fingerprint(OLD), now)
    routers.record("only", fingerprint(NEW), now=20)
    assert routers.may_apply(OLD, NEW, now=20)
