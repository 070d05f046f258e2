"""rejax's PPO on gymnax's CartPole: env, network and optimizer in one XLA program."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import rejax

from benchmarks import workloads
from benchmarks.contenders.interface import CHECK_EVERY, Trained, Until
from benchmarks.workloads import Workload

VERSION = f"{version('rejax')}, jax {jax.__version__}"


@functools.cache
def program(workload: Workload) -> tuple[Any, Callable, Callable]:
    """A first state, `advance` and `choose`, compiled once for every seed and budget."""
    ppo = rejax.PPO.create(
        env=workload.env,
        agent_kwargs={
            "hidden_layer_sizes": workload.hidden_sizes,
            "activation": workload.activation,
        },
        num_envs=workload.num_envs,
        num_steps=workload.steps,
        num_epochs=workload.epochs,
        num_minibatches=workload.cycle_steps // workload.batch_size,
        learning_rate=workload.lr,
        gamma=workloads.GAMMA,
        gae_lambda=workloads.GAE_LAMBDA,
        clip_eps=workloads.CLIP_RANGE,
        vf_coef=workloads.VALUE_WEIGHT,
        ent_coef=0.0,
        max_grad_norm=workloads.GRADIENT_CLIP["PPO"],
    )

    @jax.jit
    def advance(state: Any, cycles: int) -> Any:
        # The loop of rejax's own `train`, without its evaluations.
        return jax.lax.fori_loop(0, cycles, lambda _, state: ppo.train_iteration(state), state)

    @functools.partial(jax.jit, static_argnames="greedy")
    def choose(weights: Any, observation: Any, key: Any, greedy: bool) -> Any:
        actions = ppo.actor.apply(weights, observation[None], method="_action_dist")
        key, draw = jax.random.split(key)
        return (actions.mode() if greedy else actions.sample(seed=draw))[0], key

    @jax.jit
    def initialise(key: Any) -> Any:
        # Weakly typed leaves would make `advance` compile again for its own output.
        state = ppo.init_state(key)
        return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), state)

    return initialise, advance, choose


def train(workload: Workload, seed: int, until: Until | None = None) -> Trained:
    initialise, advance, choose = program(replace(workload, cycles=0))
    key = jax.random.PRNGKey(seed)
    state = jax.block_until_ready(initialise(key))

    def act(observation: Any, greedy: bool) -> int:
        nonlocal key
        action, key = choose(state.actor_ts.params, observation, key, greedy)
        return int(action)

    cycles = CHECK_EVERY // workload.cycle_steps if until else workload.cycles
    start = time.perf_counter()
    for _ in range(workload.cycles // cycles):
        state = jax.block_until_ready(advance(state, cycles))
        if until and until(act):
            break
    seconds = time.perf_counter() - start

    weights = jax.tree.leaves((state.actor_ts.params, state.critic_ts.params))
    return Trained(
        act=act,
        seconds=seconds,
        steps=int(state.global_step),
        updates=int(state.actor_ts.step),
        parameters=sum(weight.size for weight in weights),
    )
