import pytest

from train.fit import periodic_task
from train.fit.periodic_task import PeriodicTask


@pytest.mark.parametrize(("duration", "elapsed", "is_due"), [(0.1, 10, True), (5, 10, False), (1000, 600, True)])
def test_a_slower_task_waits_longer_up_to_a_limit(monkeypatch, duration, elapsed, is_due):
    now = 1000.0
    monkeypatch.setattr(periodic_task, "monotonic", lambda: now)
    task = PeriodicTask()
    assert task.is_due
    with task.measure_duration():
        now += duration
    now += elapsed
    assert task.is_due == is_due
