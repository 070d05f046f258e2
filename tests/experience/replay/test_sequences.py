import pytest
import torch

from rl_lightning import DQN, InputError
from rl_lightning.engine.graphs.tracing import flatten_tensors
from rl_lightning.networks.network import Context
from tests import toys
from tests.algorithms.running import GRU, fit, small, toy


@pytest.mark.parametrize(
    ("ends", "burn_in"), [("truncated", 4), ("terminated", 4), ("truncated", 1), ("truncated", 0)]
)
def test_memory_in_a_batch_is_that_of_the_steps_before(ends, burn_in):
    """A counter's history follows from its value. The ring never wraps, and no weight moves."""
    replay = {"capacity": 400, "sequence_length": 3, "burn_in": burn_in, "n_steps": 2}
    network = GRU | {"normalize_observations": False}
    env, still = toy(toys.Counter, ends=ends, length=4), {"name": "SGD", "lr": 1e-12}
    model = small(DQN, env=env, network=network, replay=replay, optimizer=still)
    batches, network = fit(model, keep_batches=True).batches, model.policy.network
    context = Context(torch.zeros(1, 8), torch.zeros(5, 1, dtype=torch.bool))
    exact = network({"observation": torch.arange(5.0)[:, None]}, context).outputs
    for batch in batches:
        now, following = (x["observation"][:, 0].long() for x in (batch.inputs, batch.next_inputs))
        goes_on, outputs = batch.discounts > 0, batch.through(network)
        assert len(now) == 8
        assert (now < 4).all()
        assert torch.equal(following[goes_on], (now + batch.rewards.round().long())[goes_on])
        torch.testing.assert_close(outputs.now(), exact[now], atol=1e-6, rtol=1e-5)
        torch.testing.assert_close(
            outputs.next()[goes_on], exact[following][goes_on], atol=1e-6, rtol=1e-5
        )


def test_no_sequence_runs_from_the_newest_step_into_the_oldest():
    replay = {"capacity": 24, "sequence_length": 4, "burn_in": 3, "batch_size": 16}
    network = GRU | {"normalize_observations": False}
    model = small(DQN, env=toy(toys.Counter, length=None), network=network, replay=replay)
    for batch in fit(model, keep_batches=True).batches:
        starts = batch.places["starts"]
        times = batch.sequences["observation"].view(starts.shape)
        assert torch.equal(batch.next_inputs["observation"], batch.inputs["observation"] + 1)
        for row in batch.places["next_rows"].tolist():
            step, sequence = divmod(row + 3 * 4, 4)
            first = max([0, *starts[: step + 1, sequence].nonzero()[:, 0].tolist()])
            assert times[first : step + 1, sequence].diff().eq(1).all()


@pytest.mark.parametrize("network", [{}, GRU])
def test_scheduled_n_steps_grow_in_batches_of_one_shape(network):
    replay = {"capacity": 400, "sequence_length": 3, "n_steps": {"start": 1, "end": 3}}
    network = network | {"normalize_observations": False}
    model = small(DQN, env=toy(toys.Counter, length=None), network=network, replay=replay)
    batches = fit(model, keep_batches=True).batches
    reach = [int((x.next_inputs["observation"] - x.inputs["observation"]).max()) for x in batches]
    assert (reach[0], reach[-1]) == (1, 3)
    assert reach == sorted(reach)
    assert len({flatten_tensors(batch, []) for batch in batches}) == 1


def test_a_schedule_of_n_steps_that_ends_at_nothing_is_refused():
    with pytest.raises(InputError, match=r"n_steps.* should start and end at 1 or more"):
        small(DQN, replay={"n_steps": {"start": 3}})
