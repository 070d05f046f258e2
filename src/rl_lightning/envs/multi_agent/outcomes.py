"""The numbers that are logged for a game."""

import re
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from rl_lightning.envs.episode_metrics import Report, by_name, read_report
from rl_lightning.envs.multi_agent.games import Agent
from rl_lightning.envs.multi_agent.seating import Seating
from rl_lightning.envs.multi_agent.table import Table

_MOST_AGENTS_LOGGED = 20
_OUTCOMES = {"win_rate": 1.0, "draw_rate": 0.5, "loss_rate": 0.0}


def _legal_name(name: object) -> str:
    return re.sub(r"[^\w-]", "_", str(name))


def _return_of(agent: Agent) -> str:
    return f"return/{_legal_name(agent)}"


def return_against(seating: Seating, index: int) -> str:
    name = PurePath(seating.opponents[index].name).name.removesuffix(".ckpt")
    return f"return_against/{index}_{_legal_name(name.rpartition('.')[2])}"


def metric_names(seating: Seating) -> list[str]:
    """All that training or evaluation may report."""
    agents = [*seating.learners, *(agent for _, agents in seating.fixed for agent in agents)]
    names = [*map(_return_of, agents)] if len(agents) <= _MOST_AGENTS_LOGGED else []
    if len(seating.opponents) > 1:
        names += [return_against(seating, index) for index in range(len(seating.opponents))]
    if seating.opponents or seating.self_play:
        names += _OUTCOMES
    if not (seating.opponents and seating.self_play):
        names.append("team_return")
    return [*names, "elo"] if seating.self_play else names


def score(table: Table, rivals: Sequence[Agent]) -> float:
    """1 if the policy's one seat earned more than each rival, ½ if as much as the best, else 0."""
    returns = table.game.returns
    lead = returns.get(table.seats[0], 0.0) - max(returns.get(agent, 0.0) for agent in rivals)
    return float(np.sign(lead) + 1) / 2


def report_game(
    table: Table, team: Sequence[Agent], rivals: Sequence[Agent], info_metrics: Sequence[str]
) -> Report:
    """`team` are the agents that the policy played, and `rivals` those that its opponent did."""
    returns = table.game.returns
    of_seats = [read_report(info, info_metrics) for info in table.infos.values()]
    report = {name: float(np.mean(values)) for name, values in by_name(of_seats).items()}
    if len(table.game.agents) <= _MOST_AGENTS_LOGGED:
        report |= {_return_of(a): each for a, each in returns.items() if a not in rivals}
    if not rivals:
        return report | {"team_return": sum(returns.get(agent, 0.0) for agent in team)}
    points = score(table, rivals)
    return report | {name: float(points == each) for name, each in _OUTCOMES.items()}
