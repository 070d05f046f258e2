"""Video of a policy's episodes, made without a display."""

import os
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from rl_lightning.core.errors import InputError, RunError, import_extra
from rl_lightning.core.ownership import check_replaceable, note_written
from rl_lightning.core.randomness import globals_preserved
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import EpisodeBatch
from rl_lightning.envs.make import dependencies_named
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.playing import Move, Observer
from rl_lightning.evaluation.standalone import Evaluation, assess
from rl_lightning.experience.source_choice import first_copy

_EVEN_SIDES = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]
# One palette for all would keep every frame in memory. With one each, frames must be stored whole.
_OWN_PALETTES = [
    "-vf",
    "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1",
    "-gifflags",
    "0",
]
# Codec, pixel format and options for ffmpeg: the combinations that browsers play.
_FORMATS = {
    ".mp4": ("libx264", "yuv420p", [*_EVEN_SIDES, "-movflags", "+faststart"]),
    ".webm": ("libvpx-vp9", "yuv420p", [*_EVEN_SIDES, "-deadline", "realtime"]),
    ".gif": ("gif", "pal8", _OWN_PALETTES),
}
_DEFAULT_FPS = 30
_OFFSCREEN = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "MUJOCO_GL": "egl"}


@contextmanager
def _offscreen() -> Iterator[None]:
    """Keep pygame and MuJoCo from looking for a display where there is none."""
    has_display = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    added = set() if has_display else _OFFSCREEN.keys() - os.environ.keys()
    os.environ.update({name: _OFFSCREEN[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@_offscreen()
def frame_rate(env: EnvConfig, evaluation: EvaluationConfig) -> float:
    """Return the env's frames a second, or refuse an env that cannot be recorded."""
    env.require("to record the policy in")
    import_extra("imageio_ffmpeg", "video")
    cannot = f'{env.name} cannot be recorded: it needs "rgb_array" in metadata["render_modes"]'
    with globals_preserved():
        with first_copy(replace(env, kwargs=env.kwargs | evaluation.env_kwargs)) as (source, plain):
            if "rgb_array" not in plain.metadata.get("render_modes", ()):
                raise InputError(cannot)
        with closing(source.maker(render_mode="rgb_array")()) as drawn:
            drawn.reset(seed=0)
            with dependencies_named():
                _as_rgb(drawn.render())
            return float(drawn.metadata.get("render_fps") or _DEFAULT_FPS)


def _as_rgb(frame: object) -> np.ndarray:
    pixels = np.asarray(frame)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.dtype != np.uint8:
        got = "None" if frame is None else f"{pixels.dtype} {pixels.shape}"
        raise InputError(f"render() should return uint8 (height, width, 3), not {got}")
    return np.ascontiguousarray(pixels)


class _VideoWriter(Observer[EpisodeBatch]):
    """Streams frames to ffmpeg, which starts once the first one gives the size."""

    def __init__(self, path: Path, fps: float) -> None:
        self._path, self._fps = path, fps
        self._stream: Generator[None, Any, None] | None = None
        self._shape: tuple[int, ...] = ()

    takes_tensors = True

    def on_move(self, envs: EpisodeBatch, move: Move) -> None:
        for frame in envs.take_frames():
            self._add(frame)

    def on_end(self, envs: EpisodeBatch) -> None:
        for frame in envs.take_frames(is_over=True):
            self._add(frame)

    def _add(self, frame: object) -> None:
        pixels = _as_rgb(frame)
        if self._stream is None:
            self._shape = pixels.shape
            codec, pixel_format, options = _FORMATS[self._path.suffix.lower()]
            self._stream = import_extra("imageio_ffmpeg", "video").write_frames(
                str(self._path.absolute()),  # or ffmpeg would read a name as an option or a URL
                (pixels.shape[1], pixels.shape[0]),
                fps=self._fps,
                codec=codec,
                pix_fmt_out=pixel_format,
                quality=None,
                macro_block_size=1,
                ffmpeg_log_level="error",
                output_params=options,
            )
            self._stream.send(None)
        if pixels.shape != self._shape:
            raise InputError(f"render() changed its size from {self._shape} to {pixels.shape}")
        try:
            self._stream.send(pixels)
        except OSError:
            raise RunError(f"ffmpeg could not write {self._path}") from None

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()


@_offscreen()
def record_video(
    player: Any, env: EnvConfig, evaluation: EvaluationConfig, path: Path, *, seed: int = 0
) -> Evaluation:
    """Evaluate the player, and write its episodes one after another as .mp4, .webm or .gif."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"the video {path} should end in one of {', '.join(_FORMATS)}")
    check_replaceable(path)
    fps = frame_rate(env, evaluation)
    partial = path.with_name(f".partial{os.getpid()}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
    bar = tqdm(desc="Recording", total=evaluation.episodes, leave=False, disable=None, delay=1)
    try:
        with bar, closing(_VideoWriter(partial, fps)) as writer:
            how = {"render_mode": "rgb_array", "observers": [writer], "on_episode": bar.update}
            result = assess(player, env, evaluation, seed, **how)
        if not partial.stat().st_size:
            raise RunError(f"ffmpeg could not write {path}")
        partial.replace(path)
        note_written(path)
    finally:
        partial.unlink(missing_ok=True)
    return result
