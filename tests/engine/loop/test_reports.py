from warmlane_engine.loop.reports import Reports


def test_quick_steps_share_a_report_but_nothing_urgent_or_last_waits():
    now, sent = 0, []
    reports = Reports(clock=lambda: now)

    def step(news, urgent=False, next_step_seconds=0.008):
        nonlocal now
        now += 0.008
        reports.add(sent.append, news, urgent)
        reports.publish(next_step_seconds)

    for news in "abcde":
        step(news)
    step("f", urgent=True)
    step("g", next_step_seconds=None)
    assert sent == [["a"], ["b", "c", "d"], ["e", "f"], ["g"]]
