import json

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import BC, InputError, NetworkConfig, Policy, estimate
from rl_lightning.__main__ import main
from rl_lightning.evaluation import fitted_q
from rl_lightning.networks.heads import StochasticHead
from rl_lightning.spaces.actions import describe_actions
from rl_lightning.spaces.observations import describe_observations
from tests.experience.logged.tables import saved

LENGTH, GAMMA = 5, 0.9
PERFECT = sum(GAMMA**step for step in range(LENGTH))


def cue_logs(folder, choices=4, episodes=400):
    """Random play, where the action that matches the cue pays 1."""
    rng, steps = np.random.default_rng(0), episodes * LENGTH
    cues, actions = rng.integers(4, size=steps), rng.integers(choices, size=steps)
    arrays = {
        "observations": np.eye(4, dtype=np.float32)[cues],
        "actions": actions,
        "rewards": (cues == actions).astype(np.float32),
        "terminations": np.zeros(steps, bool),
        "truncations": np.arange(steps) % LENGTH == LENGTH - 1,
    }
    return saved(folder, arrays)


def answering(answers):
    fields, _ = describe_observations(spaces.Box(0, 1, (4,)))
    actions = describe_actions(spaces.Discrete(4))
    policy = Policy(fields, actions, NetworkConfig(hidden_sizes=[]), StochasticHead, False)
    policy.network.output.weight.data.copy_(torch.eye(4)[answers].T)
    return policy


@pytest.mark.parametrize(
    ("answers", "share"), [([0, 1, 2, 3], 1), ([0, 1, 0, 0], 0.5), ([1, 2, 3, 0], 0)]
)
def test_the_value_is_the_policys_and_not_that_of_the_logs(answers, share, tmp_path):
    result = estimate(answering(answers), cue_logs(tmp_path), gamma=GAMMA)
    margin = result.interval.high - result.value
    assert result.value == pytest.approx(share * PERFECT, abs=max(2 * margin, 0.02))
    assert margin < 0.05 * PERFECT
    assert result.logged_value == pytest.approx(PERFECT / 4, abs=0.1)
    assert result.warnings == []


def test_an_action_that_was_never_logged_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="action 3, which was never logged"):
        result = estimate(answering([0, 1, 2, 3]), cue_logs(tmp_path, choices=3))
    assert "not to be trusted" in result.findings()["Estimate"]


def test_an_offline_run_with_no_env_ends_with_an_estimate(folder_with_store, capsys):
    data = f"--model.data.source={cue_logs(folder_with_store)}"
    small = "--model.total_steps=300", "--model.network.hidden_sizes=[16]", f"--model.gamma={GAMMA}"
    assert main(["fit", "--config=iql.yaml", data, *small, "--model.optimizer.lr=0.01"]) == 0
    assert "Estimate" in capsys.readouterr().out
    [checkpoint] = folder_with_store.glob("mlruns/*/*/last.ckpt")
    assert main(["evaluate", str(checkpoint), "--data", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["value"] == pytest.approx(PERFECT, abs=0.15)
    assert result["value"] == estimate(checkpoint).value
    assert main(["evaluate", str(checkpoint), "--data", "--episodes=3"]) == 2


def test_logs_without_rewards_or_no_logs_are_refused(tmp_path):
    arrays = dict(np.load(cue_logs(tmp_path)))
    del arrays["rewards"]
    with pytest.raises(InputError, match="rewards"):
        estimate(answering([0, 1, 2, 3]), saved(tmp_path, arrays))
    with pytest.raises(InputError, match="no data of its own"):
        estimate(answering([0, 1, 2, 3]))


def steady_logs(folder, lengths):
    """Every step pays 1, and every episode is cut."""
    cues = np.random.default_rng(0).integers(4, size=sum(lengths))
    arrays = {"observations": np.eye(4)[cues], "actions": cues, "rewards": np.ones(len(cues))}
    cut = np.isin(np.arange(len(cues)), np.cumsum(lengths) - 1)
    return saved(folder, arrays | {"terminations": cut & False, "truncations": cut})


@pytest.mark.filterwarnings("ignore:The policy leaves")
def test_a_clone_has_the_discount_that_its_run_reports(tmp_path):
    clone = BC(data=steady_logs(tmp_path, [100] * 3), total_steps=1)
    result = estimate(clone, clone.data.source)
    assert result.gamma == clone.estimate().gamma == 0.99


@pytest.mark.parametrize(("lengths", "gamma"), [([24] * 20 + [240], 0.99), ([3000], 0.999)])
def test_a_policy_has_as_long_as_the_logged_episodes_had(lengths, gamma, tmp_path):
    result = estimate(answering([0, 1, 2, 3]), steady_logs(tmp_path, lengths), gamma=gamma)
    expected = np.mean([(1 - gamma**length) / (1 - gamma) for length in lengths])
    assert [result.value, result.logged_value] == pytest.approx([expected] * 2, rel=0.01)


def test_a_long_series_is_valued_from_a_bounded_number_of_fits(tmp_path, monkeypatch):
    counts, fits = [], fitted_q._values_at_starts
    monkeypatch.setattr(
        fitted_q, "_values_at_starts", lambda *given: counts.append(len(x := fits(*given))) or x
    )
    result = estimate(answering([0, 1, 2, 3]), steady_logs(tmp_path, [2500]), gamma=1)
    assert result.value == pytest.approx(2500, rel=0.01)
    assert max(counts) < 1000


def test_an_episode_that_pays_once_is_worth_no_more_than_that(tmp_path):
    """The right answer to the cue wins at once with a chance of 0.3, and a wrong one loses."""
    rng = np.random.default_rng(0)
    seen, actions = rng.uniform(0, 1, (2000, 4)), rng.integers(4, size=2000)
    is_right = actions == seen.argmax(1)
    rewards = np.where(is_right, rng.random(2000) < 0.3, -1.0)
    arrays = {"observations": seen, "actions": actions, "rewards": rewards}
    logs = saved(tmp_path, arrays | {"terminations": rewards != 0})
    result = estimate(answering([0, 1, 2, 3]), logs, gamma=1)
    assert -1 <= result.interval.low <= result.value <= result.interval.high <= 1
    assert result.interval.high == pytest.approx(1)  # it never loses
