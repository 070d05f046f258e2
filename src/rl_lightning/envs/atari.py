"""The standard preprocessing for Atari games."""

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from rl_lightning.core.errors import InputError, import_extra


class AtariFrames(FrameStackObservation):
    """Stacks of small grey frames, as uint8 of shape (stack_size, screen_size, screen_size).

    An episode is a whole game and rewards stay as they are, so logged returns are game scores.
    `env.reward_clip` clips them for learning alone.

    Args:
        env: An ALE game made with `frameskip=1`.
        frame_skip: Frames that an action lasts. The last two are merged, as sprites flicker.
        screen_size: Height and width of a frame.
        stack_size: Frames in an observation.
        noop_max: A game starts with up to this many idle frames.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        *,
        frame_skip: int = 4,
        screen_size: int = 84,
        stack_size: int = 4,
        noop_max: int = 30,
    ) -> None:
        if not hasattr(env.unwrapped, "ale"):
            raise InputError("AtariFrames needs an Atari game, such as ALE/Pong-v5")
        if env.spec and env.spec.kwargs.get("frameskip") != 1:
            raise InputError("AtariFrames skips frames itself: set frameskip: 1 in env.kwargs")
        import_extra("cv2", "atari")
        frames = AtariPreprocessing(
            env, noop_max=noop_max, frame_skip=frame_skip, screen_size=screen_size
        )
        # Replay recognises this wrapper with this padding, and then stores each frame once.
        super().__init__(frames, stack_size, padding_type="reset")
