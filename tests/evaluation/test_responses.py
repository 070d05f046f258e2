import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.two_tanks import PI
from rl_lightning import InputError, load_config, open_store, train
from rl_lightning.evaluation.responses import step_metrics

TIMES = np.linspace(0, 40, 4_001)


@given(st.floats(-5, 5), st.floats(0.1, 9), st.sampled_from([-1, 1]))
def test_a_second_order_response_has_the_textbooks_overshoot(start, size, sign):
    damping, frequency = 0.5, np.sqrt(0.75)
    swing = np.cos(frequency * TIMES) + damping / frequency * np.sin(frequency * TIMES)
    values = start + sign * size * (1 - np.exp(-damping * TIMES) * swing)
    metrics = step_metrics(TIMES, values, np.full_like(TIMES, start + sign * size))
    assert metrics["overshoot"] == pytest.approx(np.exp(-np.pi * damping / frequency), abs=1e-4)
    assert metrics["settling_time"] == pytest.approx(8.08, abs=0.02)
    assert metrics["steady_error"] < 1e-6


def test_a_first_order_response_settles_in_four_time_constants_and_an_offset_never():
    values = 1 - np.exp(-TIMES / 2)
    exact, short = (step_metrics(TIMES, x, np.ones_like(TIMES)) for x in (values, 0.9 * values))
    assert [exact["overshoot"], exact["settling_time"]] == pytest.approx(
        [0, 2 * np.log(50)], abs=0.01
    )
    assert [short["settling_time"], short["steady_error"]] == pytest.approx([40, 0.1], abs=1e-6)


def test_each_change_of_the_reference_is_a_step_and_a_wandering_one_has_none():
    times, wanted = np.arange(21.0), np.r_[[1.0] * 11, [4.0] * 10]
    values = np.r_[0, 1.5, [1.0] * 9, 2, 3, [4.0] * 8]
    assert step_metrics(times, values, wanted) == pytest.approx(
        {"overshoot": 0.5 / 4, "settling_time": (2 + 3 * 3) / 4, "steady_error": 0}
    )
    assert step_metrics(times, times - 0.5, times) == {"steady_error": 0.5}


class Offset(PI):
    def reset(self):
        self.integral, self.integral_seconds = 0.0, np.inf


def run(references, *options):
    words = [
        *(
            "--config=plant.yaml",
            "--model.controller.player=examples.two_tanks.PI",
            "--model.total_steps=100",
            *options,
        ),
        f"--model.evaluation={{references: {references}, episodes: 4, max_share: null}}",
    ]
    return train(load_config(words), quiet=True)


def test_the_verdict_shows_both_responses_and_mlflow_gets_their_plot(folder_with_store):
    proper = [
        "--model.evaluation.baselines=[examples.two_tanks.PI]",
        "--model.controller.authority=1",
    ]
    outcome = run(
        "{level: setpoint, observation.1: observation.2}",
        f"--model.controller.player={__name__}.Offset",
        *proper,
    )
    metrics = open_store().get_run(outcome.run_id).data.metrics
    assert metrics["eval/steady_error/level"] == pytest.approx(
        metrics["eval/steady_error/observation.1"], abs=1e-6
    )
    assert metrics["verdict/baseline/controller/steady_error/level"] > 0.02
    assert len(outcome.findings["Response"].splitlines()) == 6
    assert "The steady error of level" in outcome.advice[-1]
    assert "responses.png" in [each.path for each in open_store().list_artifacts(outcome.run_id)]


def test_a_misspelt_variable_is_refused_before_training(folder_with_store):
    with pytest.raises(InputError, match="references: a step has no levl; did you mean level"):
        run("{levl: 0.5}")
