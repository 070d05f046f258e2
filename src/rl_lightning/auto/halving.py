"""Successive halving over a sweep's runs, which pause at the end of a round and resume exactly."""

import contextlib
import functools
import json
import logging
import math
import re
import shlex
import shutil
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from rl_lightning.analysis.publishing import attach_folder
from rl_lightning.auto.planning import (
    Candidate,
    HalvingPlan,
    described_task,
    of_candidates,
    plan_halving,
    seconds_allowed,
)
from rl_lightning.config.command_line import read_config, write_config
from rl_lightning.config.sections import RunConfig
from rl_lightning.core.atomic import write_file
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.output import format_return, numbered, only_warnings_from
from rl_lightning.core.tables import markdown_paragraphs
from rl_lightning.core.validation import SettingError, flatten
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.evaluation.score import rank
from rl_lightning.runs.ending import program
from rl_lightning.runs.folder import BEST, CONFIG, ROOT, folder_name, is_cut_short
from rl_lightning.runs.tracking.experiments import describe_run
from rl_lightning.runs.tracking.outages import waiting_out_outages
from rl_lightning.runs.tracking.store import open_store, store_errors
from rl_lightning.runs.tracking.tags import BEST_PREFIX, VERDICT_TAG, valid_name
from rl_lightning.runs.training import Outcome, train
from rl_lightning.settings.merge import merge
from rl_lightning.sweep.begun import kept_settings
from rl_lightning.sweep.cluster import Cluster
from rl_lightning.sweep.definition import Sweep
from rl_lightning.sweep.executor import Executor, InThisProcess, Stopped
from rl_lightning.sweep.parent_run import ParentRun, holding, status_of_parent
from rl_lightning.sweep.runner import Result, Runner, StoredRun
from rl_lightning.sweep.status_lines import StatusLines
from rl_lightning.sweep.worker import InSweep

log = logging.getLogger(__name__)

_GIVEN = "auto.yaml"
_FINALISTS = 2
_TIME_BY_FIRST_ROUND, _TIME_BY_LAST_ROUND = 0.3, 0.6  # shares of `trainer.max_time`


class _Halving:
    def __init__(self, plan: HalvingPlan, runner: Runner, began: float, seconds: float) -> None:
        self._plan = plan
        self._runner = runner
        self._metric = valid_name(runner.metric)
        self._began, self._seconds = began, seconds
        self._latest: dict[str, Result] = {}
        self.scores: list[str] = []
        """A line for each round."""
        self.steps_to_score = 0

    def seconds_left(self, share: float = 1.0) -> float:
        return self._began + share * self._seconds - time.monotonic()

    def winner(self) -> Candidate:
        running = list(self._plan.candidates)
        runner = self._runner
        rounds = self._plan.rounds
        for number, steps in enumerate(rounds, 1):
            runner.status.say(f"Round {number}: {len(running)} configs, to step {steps:,}")
            turns = math.ceil(len(running) / runner.sweep.workers)
            share = _TIME_BY_LAST_ROUND if number == len(rounds) else _TIME_BY_FIRST_ROUND
            seconds = self.seconds_left(share) / turns
            play = functools.partial(self._play, steps=steps, seconds=seconds)
            is_parallel = runner.sweep.workers > 1
            results = runner.in_parallel(play, running) if is_parallel else [*map(play, running)]
            played = dict(zip((each.name for each in running), results, strict=True))
            finished = {name: x for name, x in played.items() if x.score is not None}
            if not finished:
                causes = dict.fromkeys(x.error.splitlines()[-1] for x in results if x.error)
                raise RunError(f"every config failed: {'; '.join(causes)}")
            places = sorted(
                finished, key=lambda name: rank(finished[name].metrics, self._metric), reverse=True
            )
            self.scores.append(self._describe({name: finished[name] for name in places}, steps))
            going_on = places[: _FINALISTS if number < len(rounds) else 1]
            for name in finished.keys() - going_on:
                runner.parent.mark_pruned(runner.candidate_key(name))
            running = [each for each in running if each.name in going_on]
        return running[0]

    def _describe(self, results: Mapping[str, Result], steps: int) -> str:
        """Put a round's scores into a line, with each one's own step if time ran out."""
        costs = {each.name: each.cost for each in self._plan.candidates}
        reached = {name: int(x.metrics["env_steps"]) for name, x in results.items()}
        texts = {name: f"{name} {format_return(x.score or 0.0)}" for name, x in results.items()}
        if all(step >= int(steps / costs[name]) for name, step in reached.items()):
            return f"at step {steps:,}: {', '.join(texts.values())}"
        each = (f"{texts[name]} after {step:,} steps" for name, step in reached.items())
        return f"in equal time: {', '.join(each)}"

    def _play(self, candidate: Candidate, steps: int, seconds: float) -> Result:
        until = int(steps / candidate.cost)
        result = self._runner.run_until(until, candidate.name, candidate.config, seconds)
        self._latest[candidate.name] = result
        self.steps_to_score += int(self._plan.episodes * result.metrics.get("mean_length", 0))
        return result

    def spent(self, metric: str, without: Candidate | None = None) -> dict[str, int]:
        """Return, by name, what each candidate had logged at its last pause."""
        results = (
            (name, x) for name, x in self._latest.items() if not without or name != without.name
        )
        return {name: int(result.metrics.get(metric, 0)) for name, result in results}


def _as_begun(candidate: Candidate, runner: Runner) -> Candidate:
    """Give a candidate the settings that its run has stored, where defaults have changed since."""
    run = runner.parent.find(runner.candidate_key(candidate.name))
    kept = run and kept_settings((candidate.config, [StoredRun.of(run)], []))
    return replace(candidate, config=merge(candidate.config, kept.stored)) if kept else candidate


def _train_winner(
    halving: _Halving,
    plan: HalvingPlan,
    runner: Runner,
    task: Algorithm,
    folder: Path,
    *,
    more_steps: int,
    callbacks: Sequence[Callback],
    quiet: bool,
) -> Outcome:
    with only_warnings_from("rl_lightning"):
        winner = halving.winner()
    steps_of_winner = winner.config["model"]["init_args"]["total_steps"]
    steps_of_winner += int(more_steps / winner.cost)
    config = merge(winner.config, {"model.total_steps": steps_of_winner})
    write_config(folder / CONFIG, config)
    runner.status.say(f"{winner.name} gets the rest of the budget")
    runner.status.close()
    config, tags = runner.resumed(winner.name, config)
    added = [InSweep(tags, halving.seconds_left()), *callbacks]
    outcome = train(config, callbacks=added, quiet=quiet)
    if outcome.stopped_by:
        raise Stopped(outcome.stopped_by)
    runner.parent.mark_best([runner.candidate_key(winner.name)] if plan.rounds else [])
    if outcome.best_checkpoint:
        write_file(folder / BEST, outcome.best_checkpoint.read_bytes())
    costs = {each.name: each.cost for each in plan.candidates}
    steps = halving.spent("env_steps") | {winner.name: outcome.env_steps}
    others = halving.steps_to_score + sum(
        halving.spent("evaluation_steps", without=winner).values()
    )
    findings = {"Chose": f"{winner.name}: {winner.why}"}
    if halving.scores:
        findings["Rounds"] = "\n".join(halving.scores)
    if plan.untried:
        findings["Untried"] = plan.untried
    return replace(
        outcome,
        run_id=runner.parent.run_id,
        folder=folder,
        best_checkpoint=outcome.best_checkpoint and folder / BEST,
        env_steps=plan.probed_steps + int(sum(costs[name] * x for name, x in steps.items())),
        total_steps=task.total_steps + more_steps,
        evaluation_steps=outcome.evaluation_steps + others,
        findings={
            **outcome.findings,
            **findings,
            "Config": f"{folder / CONFIG} trains with these settings again",
        },
    )


def _publish(parent: ParentRun, outcome: Outcome) -> None:
    client, metric = parent.client, outcome.metric
    scores = {}
    if outcome.best_score is not None:
        scores[valid_name(BEST_PREFIX + metric)] = outcome.best_score
    assert outcome.folder is not None
    parent.log_result(scores, outcome.folder / CONFIG)
    if outcome.best_checkpoint:
        attach_folder(client, parent.run_id, outcome.folder, [BEST])
    if outcome.verdict:
        client.set_tag(parent.run_id, VERDICT_TAG, outcome.verdict)
    describe_run(client, parent.run_id, markdown_paragraphs(outcome.findings, outcome.advice))


def _folder(env: str, name: str) -> Path:
    """Return a search's folder. A name that is cut short keeps its number."""
    folder = folder_name(name)
    number = match[0] if (match := re.search(r"-\d{1,9}$", name)) else ""
    return ROOT / folder_name(env) / (folder + number if is_cut_short(name) else folder)


def _with_budget_of(config: dict[str, Any], folder: Path, steps: int) -> dict[str, Any]:
    """Give a config the budget that the search in `folder` began with, unless that is larger."""
    try:
        stored = read_config(folder / _GIVEN)
        began_with = stored["model"]["init_args"]["total_steps"]
        if float(began_with) > steps:
            return config
    except (InputError, KeyError, ValueError):
        return config
    trainer = {key: x for key, x in config.get("trainer", {}).items() if key != "max_time"}
    trainer |= {key: x for key, x in stored.get("trainer", {}).items() if key == "max_time"}
    rest = {key: x for key, x in config.items() if key != "trainer"}
    rest |= {"trainer": trainer} if trainer or "trainer" in stored else {}
    return merge(rest, {"model.total_steps": began_with})


def _find(
    config: dict[str, Any], first: str, task: Algorithm, *, resumes: bool
) -> tuple[str, dict[str, Any]]:
    """Return the name and first config of a search to carry on, or else those of a new one."""
    client = open_store(create=True)
    env = task.env.name
    found = None
    carried_on = ("RUNNING", "KILLED", "FINISHED", "FAILED") if resumes else ("RUNNING", "KILLED")
    for name in numbered(first, "{:.240}-{}"):
        folder, begun = _folder(env, name), config
        status = status_of_parent(client, Sweep(config=config), name, env)
        if resumes and status == "":
            begun = _with_budget_of(config, folder, task.total_steps)
            status = status_of_parent(client, Sweep(config=begun), name, env)
        if status in carried_on:
            found = name, begun
        elif status is None and not folder.exists():
            break
    return found or (name, config)


def _stopped(
    task: Algorithm, parent: ParentRun, folder: Path, by: signal.Signals, resume: str
) -> Outcome:
    steps = 0
    with contextlib.suppress(RunError), store_errors():
        steps = parent.steps_of_children()
    return Outcome(
        run_id=parent.run_id,
        folder=folder,
        checkpoint=None,
        best_checkpoint=None,
        score=None,
        best_score=None,
        env_steps=steps,
        total_steps=task.total_steps,
        stopped_by=by,
        rank=0,
        findings={"Resume": resume},
    )


def _executor(
    run: RunConfig, task: Algorithm, callbacks: Sequence[Callback]
) -> AbstractContextManager[Executor]:
    if run.cluster is None:
        return contextlib.nullcontext(InThisProcess(callbacks))
    if task.env.max_open is not None:
        raise SettingError("run.cluster", "cannot be combined with env.max_open")
    return contextlib.closing(Cluster(run.cluster, 1, run.cluster_gpus, callbacks))


def _resume_command(folder: Path, config: Mapping[str, Any], begun: Mapping[str, Any]) -> str:
    words = ["fit", "--config", str(folder / _GIVEN), "--ckpt_path", "last"]
    now, then = flatten(config), flatten(begun)
    for key in ("model.init_args.total_steps", "trainer.max_time"):
        if now.get(key) != then.get(key):
            words += [f"--{key.replace('init_args.', '')}", json.dumps(now.get(key), default=str)]
    return f"{program()} {shlex.join(words)}"


def train_auto(config: Mapping[str, Any], callbacks: Sequence[Callback], *, quiet: bool) -> Outcome:
    """Train with `auto.yaml`: choose among candidates by successive halving, and finish the best.

    The same settings carry on a search that was stopped. `ckpt_path: last` carries on any search,
    and then a larger budget goes to its winner.
    """
    began = time.monotonic()
    config = merge(config, {"model.env": {}})  # a factory or an `EnvConfig` becomes keys
    if (resumed := config.pop("ckpt_path", None)) not in (None, "last"):
        raise InputError("auto.yaml resumes with --ckpt_path last; leave it out to resume one run")
    whole = described_task(config)
    seed, env = config.setdefault("seed_everything", 0), whole.env.name
    if type(seed) is not int:
        raise InputError("auto.yaml needs a number for seed_everything, so that it can carry on")
    run = RunConfig.of(config)
    own = config.get("run", {})
    asked = of_candidates(config)
    with store_errors():
        name, config = _find(asked, run.name or f"auto-seed{seed}", whole, resumes=bool(resumed))
    task = whole if config is asked else described_task(config)
    folder = _folder(env, name)
    resume = _resume_command(folder, asked, config)

    def open_parent() -> ParentRun:
        write_config(folder / _GIVEN, {**config, "run": {**own, "name": name}})
        with store_errors():
            return ParentRun(open_store(), Sweep(config=config), name, env, scope=env)

    with (
        _executor(run, task, callbacks) as executor,
        holding(folder, shared=False),
        contextlib.closing(StatusLines(quiet=quiet)) as lines,
        waiting_out_outages(),
        _offering(resume, folder),
    ):
        lines.say(f"Auto on {env} for {whole.total_steps:,} steps, seed {seed}")
        if resumed and not (folder / _GIVEN).exists():
            lines.say("No search has these settings and at most this budget, so this is a new one")
        try:
            plan = plan_halving(config, task, folder)
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, InputError):
                with open_parent().recording_status(folder, resume):
                    raise
            if not (folder / _GIVEN).exists():  # no search has begun here
                shutil.rmtree(folder)
            raise
        lines.say(f"A probe of {plan.probed_steps:,} steps suggests:")
        for line in (*(f"{each.name}: {each.why}" for each in plan.candidates), *plan.notes):
            lines.say(f"  {line}")
        parent = open_parent()
        base = Sweep(config={}, episodes=plan.episodes, workers=executor.capacity)
        runner = Runner(base, plan.metric, parent, executor, lines)
        try:
            with parent.recording_status(folder, resume):
                if parent.has_other_defaults:
                    plan = replace(plan, candidates=[_as_begun(x, runner) for x in plan.candidates])
                outcome = _train_winner(
                    _Halving(plan, runner, began, seconds_allowed(asked)),
                    plan,
                    runner,
                    task,
                    folder,
                    more_steps=whole.total_steps - task.total_steps,
                    callbacks=callbacks,
                    quiet=quiet,
                )
                _publish(parent, outcome)
        except (Stopped, KeyboardInterrupt) as stop:
            return _stopped(whole, parent, folder, getattr(stop, "by", signal.SIGINT), resume)
    return outcome


@contextlib.contextmanager
def _offering(resume: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception:
        if (folder / _GIVEN).exists():
            log.warning("the search has failed; once the cause is mended, resume with: %s", resume)
        raise
