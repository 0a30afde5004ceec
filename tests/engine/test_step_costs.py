import pytest

from foredraft_engine.layer_specs import ExpertsSpec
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


def test_with_experts_the_first_rows_cost_the_most():
    experts = ExpertsSpec(count=32, top_k=8, hidden=1, inner=1)
    true = {rows: 1 + experts.touched(rows) / 8 + rows / 50 for rows in (1, 2, 3, 4, 8, 12, 32, 64)}
    measured = {rows: true[rows] for rows in (1, 4, 32, 64)}
    costs = StepCosts(measured | {8: 9.0}, experts)
    assert {rows: costs.seconds(rows) for rows in true} == pytest.approx(true, rel=0.05)
    assert StepCosts(measured).seconds(4) < 0.6 * true[4]
