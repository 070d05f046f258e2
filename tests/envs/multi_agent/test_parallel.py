from contextlib import closing

import lightning
import numpy as np
import pytest

from rl_lightning import DQN, PPO, SAC, EnvConfig, InputError, RunError, evaluate, load_policy
from rl_lightning.experience.source_choice import inspect_env
from tests import toys
from tests.algorithms.running import assert_same_weights, fit, small, toy
from tests.envs.multi_agent.toy_games import Named, Roles, Shifts


def test_an_absent_agent_gets_no_action_and_gives_no_sample():
    info = inspect_env(EnvConfig(factory=Shifts, agents={"identity": True}))
    samples = {0: [], 1: []}
    with closing(info.source.open(info, info.layout(info.fields, info.actions))) as envs:
        before = envs.reset([0, 1])
        for _ in range(10):
            step = envs.step(before["action_mask"].argmax(1)[:, None])
            finals = iter(step.final_observations["state"][:, 0] if step.final_observations else ())
            for row in np.flatnonzero([1, 1] if step.valid is None else step.valid):
                assert before["agent_id"][row] == row
                end = (
                    "terminated" * step.terminated[row].item() or "cut" * step.truncated[row].item()
                )
                sample = before["observation"][row, 0], step.rewards[row, 0], end
                samples[row].append(sample)
                assert before["state"][row, 0] == 10 * sample[0]
                assert not end or next(finals) == 50 or end == "terminated"
            before = step.observations
        report = {"success_rate": 1, "return/early": 3, "return/late": 40, "team_return": 43}
        assert envs.take_reports() == [report] * 2
    assert samples[0] == [(0, 1, ""), (1, 1, "terminated"), (4, 1, "cut")] * 2
    assert samples[1] == [(1, 10, ""), (2, 10, ""), (3, 10, ""), (4, 10, "cut")] * 2


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (PPO, {"network": {"memory": "gru"}, "streams": {"task": {}, "cost": {"source": "info"}}}),
        (DQN, {}),
        (SAC, {}),
    ],
)
def test_any_algorithm_trains_and_logs_team_and_agent_returns(algorithm, settings):
    env = toy(Shifts, **{"actions": toys.LINE} if algorithm is SAC else {})
    model = small(algorithm, env=env, evaluation={"every": 64, "episodes": 2}, **settings)
    watch = fit(model)
    for name, value in {"team_return": 43, "return/early": 3, "return/late": 40}.items():
        assert set(watch.curve(f"rollout/{name}")) == set(watch.curve(f"eval/{name}")) == {value}
    assert set(watch.curve("eval/mean_return")) == {21.5}


def test_a_shared_policy_learns_each_role_from_the_identity(tmp_path):
    env = toy(Roles, num_envs=8) | {"agents": {"identity": True}}
    model = small(PPO, env=env, optimizer={"lr": 0.02}, total_steps=512)
    fit(model, save_to=tmp_path / "last.ckpt")
    policy = load_policy(tmp_path / "last.ckpt")
    assert [policy.act([1], agent=agent) for agent in (0, 1)] == [0, 1]
    assert policy.act_batch([[1], [1]], agents=[1, 0]).tolist() == [1, 0]
    assert evaluate(policy).mean_return == 1
    with pytest.raises(InputError, match="agent None instead of one of 0, 1"):
        policy.act([1])


def test_only_the_critic_reads_the_state(tmp_path):
    model = small(PPO, env=toy(Shifts), network={"critic_observation_keys": ["state"]})
    assert (
        "state" in fit(model, save_to=tmp_path / "last.ckpt", keep_batches=True).batches[0].inputs
    )
    assert load_policy(tmp_path / "last.ckpt").act([0], action_mask=[0, 1, 0]) == 1
    with pytest.raises(InputError, match="no agent sees state"):
        small(PPO, env=toy(Shifts), network={"observation_keys": ["state"]})


def test_other_spaces_need_a_policy_of_their_own_or_a_fixed_player():
    env = toy(Shifts, fault="spaces")
    with pytest.raises(InputError, match=r"env.agents.fixed: \{late: random\}"):
        small(DQN, env=env)
    seen = set()

    def legal(observation, agent, info):
        seen.add((agent, observation.shape))
        return int(info["action_mask"].argmax())

    for player in ("random", legal):
        watch = fit(small(PPO, env=env | {"agents": {"fixed": {"la*": player}}}))
        assert set(watch.curve("rollout/team_return")) == {3}
        assert set(watch.curve("rollout/return/late")) == {40}
    assert seen == {("late", (2,))}


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ({"fixed": {"lat": "random"}}, "did you mean late"),
        ({"fixed": {"*": "random"}}, "leaves no agent"),
        ({"fixed": {"late": "nowhere.ckpt"}}, "env.agents.fixed: nowhere.ckpt is missing"),
        ({"fixed": {"late": "rnadom"}}, "should be random, a .ckpt file"),
        ({"fixed": {"late": lambda: 0}}, "as a player: too many positional"),
        ({"fixed": {"late": "random"}, "self_play": {}}, "needs two agents"),
    ],
)
def test_a_bad_seating_is_refused(agents, message):
    with pytest.raises(InputError, match=message):
        small(PPO, env=toy(Shifts) | {"agents": agents})


def test_a_single_env_has_no_agents_to_seat():
    with pytest.raises(InputError, match="is for a PettingZoo environment"):
        small(PPO, env={"agents": {"identity": True}})


def test_a_bad_value_names_the_env_and_the_step():
    with pytest.raises(RunError, match=r"env 0 returned NaN .* at step 3"):
        fit(small(PPO, env=toy(Shifts, fault="nan")))


def test_a_callback_reaches_each_game():
    class Raise(lightning.Callback):
        def on_train_start(self, trainer, model):
            model.envs.set_attr("pay", 2)
            assert list(model.envs.get_attr("pay")) == [2, 2]

    assert fit(small(PPO, env=toy(Shifts)), Raise()).curve("rollout/team_return")[-1] == 86


@pytest.mark.slow
def test_workers_change_nothing():
    models = [small(PPO, env=toy(Shifts) | {"workers": workers}) for workers in (0, 2)]
    assert [fit(model).curve("rollout/team_return")[-1] for model in models] == [43, 43]
    assert_same_weights(*models)


def test_a_missing_pettingzoo_names_its_extra(monkeypatch):
    def import_nothing(name):
        raise ModuleNotFoundError(name="mpe2")

    monkeypatch.setattr("rl_lightning.core.components.importlib.import_module", import_nothing)
    with pytest.raises(InputError, match=r'pip install ".\[pettingzoo\]"'):
        inspect_env(EnvConfig(factory="mpe2.simple_spread_v4.parallel_env"))


def test_agents_whose_names_look_alike_have_a_metric_each():
    report = fit(small(PPO, env=toy(Named, names=["red 1", "red.1", "red_1"]))).reports[-1]
    returns = {key: x for key, x in report.items() if key.startswith("rollout/return/")}
    assert sorted(returns.values()) == [0, 1, 2]
    assert returns["rollout/return/red_1"] == 2


@pytest.mark.parametrize(("names", "fixed"), [(["p[1]", "p1"], "p[1]"), ([1, 0], 1)])
def test_an_exact_name_wins_over_a_pattern(names, fixed):
    config = EnvConfig(factory=Named, kwargs={"names": names}, agents={"fixed": {fixed: "random"}})
    assert inspect_env(config).source.seating.learners == (names[1],)


class PaidLate(Shifts):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {"early": 5.0} | rewards, *rest


class PaidEarly(Shifts):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, rewards | {"late": 7.0} if self.time == 1 else rewards, *rest


def rewards_by_row(factory, steps):
    info = inspect_env(EnvConfig(factory=factory))
    rewards = {0: [], 1: []}
    with closing(info.source.open(info, info.layout(info.fields, info.actions))) as envs:
        before = envs.reset([0, 1])
        for _ in range(steps):
            step = envs.step(before["action_mask"].argmax(1)[:, None])
            for row in np.flatnonzero([1, 1] if step.valid is None else step.valid):
                rewards[row].append((before["observation"][row, 0], step.rewards[row, 0]))
            before = step.observations
    return rewards


def test_a_reward_after_an_agent_has_finished_goes_to_its_last_transition():
    rewards = rewards_by_row(PaidLate, 60)
    # The first game shows that it pays late. 5 comes while absent, and on coming back.
    assert set(rewards[0][3:]) == {(0, 1), (1, 1 + 5), (4, 1 + 5)}
    assert set(rewards[1]) == {(time, 10) for time in (1, 2, 3, 4)}


def test_a_reward_before_the_first_move_goes_to_the_first_transition():
    assert rewards_by_row(PaidEarly, 5)[1] == [(1, 17), (2, 10), (3, 10), (4, 10)]


@pytest.mark.parametrize(
    ("algorithm", "agents"), [(DQN, {}), (PPO, {"policies": {"a": ["early"], "b": ["late"]}})]
)
def test_a_game_that_pays_late_trains_and_counts_every_reward(algorithm, agents):
    watch = fit(small(algorithm, env=toy(PaidLate) | {"agents": agents}))
    assert set(watch.curve("rollout/return/early")) == {3 + 2 * 5}


class Respawning(Shifts):
    def __init__(self, reads_action):
        super().__init__()
        self.reads_action = reads_action

    def step(self, actions):
        self.time += 1
        rewards = {agent: 0 * actions[agent] for agent in self.agents if self.reads_action}
        self.agents = ["early", "late"]
        observations, infos = self._observe(self.agents)
        return observations, rewards, {"early": self.time == 3}, {}, infos


@pytest.mark.parametrize("reads_action", [False, True])
def test_an_agent_that_respawns_at_once_is_named(reads_action):
    with pytest.raises((InputError, RunError), match="early as finished, but played on"):
        fit(small(PPO, env=toy(Respawning, reads_action=reads_action)))


def test_a_game_of_turns_made_parallel_is_refused_with_the_cause():
    from pettingzoo.classic.tictactoe.tictactoe import env
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    with pytest.raises((InputError, RunError), match="without turn_based_aec_to_parallel"):
        fit(small(PPO, env=toy(env) | {"wrappers": [turn_based_aec_to_parallel]}))
