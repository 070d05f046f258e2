"""Successive halving over a sweep's runs, which pause at the end of a round and resume exactly."""

import contextlib
import dataclasses
import functools
import itertools
import shlex
import shutil
import signal
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from rl_lightning.analysis.publishing import attach_folder
from rl_lightning.auto.planning import (
    Entrant,
    RacePlan,
    described_task,
    of_entrants,
    plan_race,
    with_env_as_keys,
)
from rl_lightning.config.sections import RunConfig
from rl_lightning.core.atomic import replacing
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.output import format_return, only_warnings_from
from rl_lightning.core.tables import markdown_paragraphs
from rl_lightning.core.validation import SettingError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.evaluation.score import rank
from rl_lightning.runs.ending import program
from rl_lightning.runs.folder import BEST, CONFIG, ROOT, folder_name
from rl_lightning.runs.tracking.experiments import describe_run
from rl_lightning.runs.tracking.store import open_store, store_errors
from rl_lightning.runs.tracking.tags import BEST_PREFIX, VERDICT_TAG, valid_name
from rl_lightning.runs.training import Outcome, train
from rl_lightning.settings.encoding import encode_config
from rl_lightning.settings.merge import merge
from rl_lightning.settings.syntax import dump_yaml
from rl_lightning.sweep.cluster import Cluster
from rl_lightning.sweep.definition import Sweep
from rl_lightning.sweep.executor import Executor, InThisProcess, Stopped
from rl_lightning.sweep.parent_run import ParentRun, holding, status_of_parent
from rl_lightning.sweep.runner import Result, Runner
from rl_lightning.sweep.status_lines import StatusLines

_GIVEN = "auto.yaml"
_FINALISTS = 2


class _Race:
    def __init__(self, plan: RacePlan, runner: Runner) -> None:
        self._plan, self._runner, self._metric = plan, runner, valid_name(runner.metric)
        self._latest: dict[str, Result] = {}
        self.scores: list[str] = []
        """A line for each round."""
        self.steps_to_score = 0

    def winner(self) -> Entrant:
        running = list(self._plan.entrants)
        for number, steps in enumerate(self._plan.rounds, 1):
            self._runner.status.say(f"Round {number}: {len(running)} configs, to step {steps:,}")
            score, runner = functools.partial(self._score, steps=steps), self._runner
            in_order = (
                runner.in_parallel(score, running)
                if runner.sweep.workers > 1
                else map(score, running)
            )
            scores = dict(zip((each.name for each in running), in_order, strict=True))
            finished = {name: score for name, score in scores.items() if score is not None}
            if not finished:
                raise RunError("every config failed; the causes are above")
            ranks = {name: rank(self._latest[name].metrics, self._metric) for name in finished}
            places = sorted(finished, key=ranks.__getitem__, reverse=True)
            ranked = ", ".join(f"{name} {format_return(finished[name])}" for name in places)
            self.scores.append(f"at step {steps:,}: {ranked}")
            going_on = places[: _FINALISTS if number < len(self._plan.rounds) else 1]
            for name in finished.keys() - going_on:
                self._runner.prune(name)
            running = [each for each in running if each.name in going_on]
        return running[0]

    def _score(self, entrant: Entrant, steps: int) -> float | None:
        until = int(steps / entrant.cost)
        result = self._runner.run_until(until, entrant.name, entrant.config)
        self._latest[entrant.name] = result
        self.steps_to_score += int(self._plan.episodes * result.metrics.get("mean_length", 0))
        return result.score

    def spent(self, metric: str, without: Entrant | None = None) -> dict[str, int]:
        """By name, what each entrant had logged at its last pause."""
        results = (
            (name, x) for name, x in self._latest.items() if not without or name != without.name
        )
        return {name: int(result.metrics.get(metric, 0)) for name, result in results}


def _write(path: Path, config: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(dump_yaml(encode_config(config)).encode())


def _train_winner(
    plan: RacePlan, runner: Runner, task: Algorithm, folder: Path, **options: Any
) -> Outcome:
    race = _Race(plan, runner)
    with only_warnings_from("rl_lightning"):
        winner = race.winner()
    _write(folder / CONFIG, winner.config)
    runner.status.say(f"{winner.name} gets the rest of the budget")
    runner.status.close()
    outcome = train(runner.resumed_config(winner.name, winner.config), **options)
    if outcome.stopped_by:
        raise Stopped(outcome.stopped_by)
    if outcome.best_checkpoint:
        with replacing(folder / BEST) as file:
            file.write(outcome.best_checkpoint.read_bytes())
    costs = {each.name: each.cost for each in plan.entrants}
    steps = race.spent("env_steps") | {winner.name: outcome.env_steps}
    others = race.steps_to_score + sum(race.spent("evaluation_steps", without=winner).values())
    inexact = task.env_info.inexact_because if plan.rounds else None
    exactly = f"but not bit for bit: {inexact}" if inexact else "bit for bit on a CPU"
    findings = {"Chose": f"{winner.name}: {winner.why}"}
    findings |= {"Race": "\n".join(race.scores)} if race.scores else {}
    return dataclasses.replace(
        outcome,
        run_id=runner.parent.run_id,
        folder=folder,
        best_checkpoint=outcome.best_checkpoint and folder / BEST,
        env_steps=plan.surveyed_steps + int(sum(costs[name] * x for name, x in steps.items())),
        total_steps=task.total_steps,
        evaluation_steps=outcome.evaluation_steps + others,
        findings={
            **outcome.findings,
            **findings,
            "Config": f"{folder / CONFIG} trains it again, {exactly}",
        },
    )


def _publish(parent: ParentRun, outcome: Outcome) -> None:
    client, metric = parent.client, outcome.metric
    scores = (
        {} if outcome.best_score is None else {valid_name(BEST_PREFIX + metric): outcome.best_score}
    )
    assert outcome.folder is not None
    parent.log_result(scores, outcome.folder / CONFIG)
    if outcome.best_checkpoint:
        attach_folder(client, parent.run_id, outcome.folder, [BEST])
    if outcome.verdict:
        client.set_tag(parent.run_id, VERDICT_TAG, outcome.verdict)
    describe_run(client, parent.run_id, markdown_paragraphs(outcome.findings, outcome.advice))


def _name(sweep: Sweep, first: str, env: str, *, resumes: bool) -> str:
    """That of a race with these settings to carry on, or else a new one."""
    client, found = open_store(create=True), None
    for name in itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2))):
        status = status_of_parent(client, sweep, name, env)
        if status in ("RUNNING", "KILLED") or (resumes and status in ("FINISHED", "FAILED")):
            found = name
        elif status is None and not (ROOT / folder_name(env) / folder_name(name)).exists():
            break
    return found or name


def _stopped(task: Algorithm, parent: ParentRun, folder: Path, by: signal.Signals) -> Outcome:
    command = f"{program()} fit --config {shlex.quote(str(folder / _GIVEN))} --ckpt_path last"
    return Outcome(
        *(parent.run_id, folder, None, None, None, None),
        env_steps=parent.steps_of_children(),
        total_steps=task.total_steps,
        stopped_by=by,
        rank=0,
        findings={"Resume": command},
    )


def _executor(
    run: RunConfig, task: Algorithm, callbacks: Sequence[Callback]
) -> AbstractContextManager[Executor]:
    if run.cluster is None:
        return contextlib.nullcontext(InThisProcess(callbacks))
    if task.env.max_open is not None:
        raise SettingError("run.cluster", "cannot be combined with env.max_open")
    return contextlib.closing(Cluster(run.cluster, 1, run.cluster_gpus, callbacks))


def run_race(config: Mapping[str, Any], callbacks: Sequence[Callback], *, quiet: bool) -> Outcome:
    """The same settings carry on a race that was stopped, and with `ckpt_path: last` any race."""
    config = with_env_as_keys(config)
    if (resumed := config.pop("ckpt_path", None)) not in (None, "last"):
        raise InputError("auto.yaml resumes with --ckpt_path last; leave it out to resume one run")
    with contextlib.closing(described_task(config)) as task:
        pass
    seed, env = config.setdefault("seed_everything", 0), task.env.name
    if type(seed) is not int:
        raise InputError("auto.yaml needs a number for seed_everything, so that it can carry on")
    run, given, config = RunConfig.of(config), config, of_entrants(config)
    sweep = Sweep(config=config)
    with store_errors():
        name = _name(sweep, run.name or f"auto-seed{seed}", env, resumes=bool(resumed))
    folder = ROOT / folder_name(env) / folder_name(name)
    with (
        _executor(run, task, callbacks) as executor,
        holding(folder, shared=False),
        contextlib.closing(StatusLines(quiet=quiet)) as lines,
    ):
        lines.say(f"Auto on {env} for {task.total_steps:,} steps, seed {seed}")
        try:
            plan = plan_race(config, task, folder)
        except BaseException:
            if not (folder / _GIVEN).exists():  # no race has begun here
                shutil.rmtree(folder)
            raise
        _write(folder / _GIVEN, merge(given, {"run.name": name}))
        lines.say(f"A survey of {plan.surveyed_steps:,} steps suggests:")
        for line in (*(f"{each.name}: {each.why}" for each in plan.entrants), *plan.notes):
            lines.say(f"  {line}")
        with store_errors():
            parent = ParentRun(open_store(), sweep, name, env, scope=env)
        base = Sweep(config={}, episodes=plan.episodes, workers=executor.capacity)
        runner = Runner(base, task.evaluation.metric, parent, executor, lines)
        try:
            with parent.recording_status():
                outcome = _train_winner(
                    plan, runner, task, folder, callbacks=callbacks, quiet=quiet
                )
                _publish(parent, outcome)
        except (Stopped, KeyboardInterrupt) as stop:
            return _stopped(task, parent, folder, getattr(stop, "by", signal.SIGINT))
    return outcome
