"""Errors that name the environment and the step at fault."""

from rl_lightning.core.errors import RunError

_SIGNAL_EXIT_CODES = range(129, 160)


def env_fault(name: str, what: str, step: int, episode_step: int | None = None) -> RunError:
    """The error for an environment that returned `what`."""
    in_episode = "" if episode_step is None else f" (step {episode_step} of its episode)"
    return RunError(f"{name} returned {what}{',' * (',' in what)} at step {step}{in_episode}")


def exit_fault(error: SystemExit, who: str = "the environment", where: str = "") -> BaseException:
    """What to raise instead. Left alone, `sys.exit(0)` would end the run as if it had finished."""
    if error.code in _SIGNAL_EXIT_CODES:  # our own handler, which may interrupt any code
        return error
    return RunError(f"{who} called sys.exit({error.code!r}) {where}".strip())
