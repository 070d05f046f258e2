import pytest

from rl_lightning.sweep.executor import GpuPool, visible_gpus


@pytest.mark.parametrize(
    ("variable", "gpus"),
    [
        (None, ["0", "1", "2"]),
        ("5, 3", ["5", "3"]),
        ("GPU-a1,MIG-b2", ["GPU-a1", "MIG-b2"]),
        ("1,-1,2", ["1"]),
        ("", []),
    ],
)
def test_a_scheduler_s_choice_of_gpus_is_kept(monkeypatch, variable, gpus):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert visible_gpus(lambda: 3) == gpus


def test_each_run_gets_the_gpu_with_the_fewest():
    pool = GpuPool(["4", "7"])
    with pool.borrowed() as first:
        with pool.borrowed() as second:
            pass
        with pool.borrowed() as third, pool.borrowed() as fourth:
            taken = [each["CUDA_VISIBLE_DEVICES"] for each in (first, second, third, fourth)]
    assert taken == ["4", "7", "7", "4"]
