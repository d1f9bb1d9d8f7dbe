from flows.engine import lines
from flows.engine.lines import Lines, Pace


def test_the_time_left_ignores_loading_and_resumed_steps():
    pace = Pace(1000)
    assert pace.time_left(0, 0.0) == ""
    for step in range(1, 701):  # After a minute of loading, the checkpoint's curve is replayed at once.
        assert pace.time_left(step, 60 + step / 1e4) == ""
    assert [pace.time_left(700 + n, 60.07 + 2 * n) for n in range(1, 4)] == ["about 10 min left"] * 3
    assert pace.time_left(1000, 700.0) == ""


def test_the_time_left_follows_rollouts_that_end_in_bursts():
    pace = Pace(320)
    said = [pace.time_left(done, 10 * -(-done // 32) + done / 1e4) for done in range(129)]
    assert said[-1] == "about 60 s left"


def test_a_pipe_gets_a_line_only_from_a_long_stage(monkeypatch):
    written, now = [], 0
    monkeypatch.setattr(lines, "time", type("Clock", (), {"monotonic": lambda: now}))
    for total in (100, 200):
        with Lines(written.append, is_quiet=True).bar("train", total) as advance:
            for done in range(1, total + 1):
                now += 1
                advance(done, "loss 0.5")
    assert written == ["train: 121/200 in 2 min, about 79 s left, loss 0.5"]
