import pytest

from foredraft_engine.step_costs import StepCosts


def test_costs_are_interpolated_and_extended():
    costs = StepCosts({1: 0.1, 16: 0.1, 32: 0.2})
    assert [costs.seconds(rows) for rows in (1, 9, 24, 64)] == pytest.approx([0.1, 0.1, 0.15, 0.4])


def test_one_slow_measurement_does_not_write_a_size_off():
    costs = StepCosts({1: 0.1, 8: 0.5, 16: 0.1})
    assert costs.seconds(8) == pytest.approx(0.1)


def test_costs_follow_a_machine_that_slows_down():
    costs = StepCosts({1: 0.1, 16: 0.1})
    for _ in range(30):
        costs.record(16, 0.3)
    assert costs.seconds(16) == pytest.approx(0.3, rel=0.05)
