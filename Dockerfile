# Any Debian or Ubuntu base with Python 3.11 or newer, its venv module and its headers. It needs no
# CUDA: PyPI's torch brings those libraries, and `docker run --gpus all` brings the host's driver.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

# g++ builds compiled updates. EGL renders MuJoCo without a display: with NVIDIA's driver where
# the container has it, and otherwise with Mesa on the CPU.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        g++ libegl1 libgl1 libopengl0 libegl-mesa0 libgl1-mesa-dri \
    && rm -rf /var/lib/apt/lists/* \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
        >/usr/share/glvnd/egl_vendor.d/10_nvidia.json

ARG UID=1000
# The base may have that id already: root, or Ubuntu's own first user.
RUN useradd --non-unique --uid "${UID}" --create-home trainer \
    && install -d -o trainer -g trainer /workspace /workspace/mlruns \
    && python3 -m venv /opt/venv

ENV PATH=/opt/venv/bin:${PATH} \
    PYTHONUNBUFFERED=1 \
    NUMBA_CACHE_DIR=/workspace/mlruns/.numba \
    RL_LIGHTNING_CACHE_DIR=/workspace/mlruns/.graphs \
    RL_LIGHTNING_STATE_DIR=/workspace/mlruns/.state \
    MUJOCO_GL=egl \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics

# Dependencies come before the source, so that editing it reuses their layers.
COPY constraints.txt /opt/project/
RUN pip install --no-cache-dir --constraint /opt/project/constraints.txt torch

# Comma-separated, such as mujoco,export. An empty package stands in for the source.
ARG EXTRAS=""
COPY pyproject.toml /opt/project/
RUN cd /opt/project && touch README.md && mkdir -p src/rl_lightning \
    && pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[${EXTRAS}]}"

COPY . /opt/project/
RUN pip install --no-cache-dir --no-deps --force-reinstall /opt/project

USER trainer
WORKDIR /workspace
VOLUME /workspace/mlruns
# No shell in between: the trainer is process 1, and `docker stop` reaches it as SIGTERM.
ENTRYPOINT ["rl-lightning"]
CMD ["--help"]
