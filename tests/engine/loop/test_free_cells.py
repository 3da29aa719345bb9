from warmlane_engine.loop.free_cells import PERIOD_SECONDS, FreeCells


def due(*periods):
    """Takes the cells in use during each period, and says at whose end they are given back."""
    free_cells = FreeCells()
    verdicts = [
        [
            free_cells.are_due(cells, n * PERIOD_SECONDS - (step < len(period)))
            for step, cells in enumerate(period, 1)
        ]
        for n, period in enumerate(periods, 1)
    ]
    return list(map(any, verdicts))


def test_cells_go_back_once_a_whole_period_had_no_need_of_them():
    assert due([0], [5000, 100], [100], [100]) == [False, False, True, False]


def test_cells_that_are_needed_in_every_period_stay():
    assert not any(due([0], *[[5000, 100]] * 4))
    assert not any(due([30_000], [29_000], [29_000]))
