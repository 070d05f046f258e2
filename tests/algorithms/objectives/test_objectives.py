import pytest
import torch

from rl_lightning import DQN, PPO, KLConfig, NetworkConfig, load_policy
from rl_lightning.algorithms.objectives.curiosity import Curiosity
from rl_lightning.algorithms.objectives.kl import KLPenalty
from rl_lightning.experience.rollouts.batches import Prediction
from rl_lightning.spaces.fields import Field
from tests import toys
from tests.algorithms.running import fit, small, toy


@pytest.mark.parametrize(
    ("kl", "weight"), [(0.021, 0.75), (0.019, 0.5), (0.006, 0.5), (0.004, 0.25)]
)
def test_the_kl_weight_adapts_outside_a_factor_of_two(kl, weight):
    penalty = KLPenalty(KLConfig(weight=0.5, target=0.01))
    penalty.adapt(kl)
    assert penalty.weight == weight


def test_curiosity_fades_where_it_has_been():
    torch.manual_seed(0)
    curiosity = Curiosity([Field("cell", (), "discrete", (), "int64", (4,), (0,))])
    everywhere, visited = {"cell": torch.arange(4)}, {"cell": torch.arange(3)}
    optimizer = torch.optim.Adam(curiosity.predictor.parameters(), 1e-2)
    with torch.no_grad():
        curiosity.rewards(everywhere)
    for _ in range(100):
        optimizer.zero_grad()
        curiosity(Prediction(visited, None, None, None), {})[0].backward()
        optimizer.step()
    with torch.no_grad():
        novelty = curiosity.rewards(everywhere)
    assert novelty[3] > 100 * novelty[:3].max()


@pytest.mark.parametrize(
    ("teacher_algorithm", "term", "width"),
    [(PPO, "feature", 16), (PPO, "feature", 5), (PPO, "action", 5), (DQN, "action", 5)],
)
def test_a_student_approaches_a_teacher_that_stays_frozen(teacher_algorithm, term, width, tmp_path):
    env, path = toy(toys.Counter), tmp_path / "teacher.ckpt"
    network = NetworkConfig(hidden_sizes=[width], initialization="torch")
    fit(small(teacher_algorithm, 1, env=env, network=network, optimizer={"lr": 0.05}), save_to=path)
    teacher = {"checkpoint": path, f"{term}_weight": 100}
    student = small(PPO, env=env, teacher=teacher, optimizer={"lr": 0.02}, total_steps=480)
    errors = fit(student).curve(f"loss/teacher_{term}s")
    assert errors[-1] < errors[0] / 5
    frozen = student.objectives["teacher"].teacher.state_dict()
    torch.testing.assert_close(frozen, load_policy(path).state_dict(), rtol=0, atol=0)
