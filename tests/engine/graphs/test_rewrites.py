import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from rl_lightning.engine.graphs.rewrites import Rewrites

aten = torch.ops.aten
SIZES = st.sampled_from([1, 2, 15, 16, 20, 33, 64, 100, 256, 300, 384])


def matrix(rows, columns, is_transposed, seed):
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    return values.T.contiguous().T if is_transposed else values


@pytest.mark.parametrize("replaces_blas", [False, True])
@settings(deadline=None, derandomize=True, max_examples=60)
@given(SIZES, SIZES, SIZES, st.booleans(), st.booleans())
def test_a_rewritten_layer_is_torchs(replaces_blas, height, depth, width, flips_a, flips_b):
    a, b = matrix(height, depth, flips_a, 0), matrix(depth, width, flips_b, 1) / depth
    bias = torch.linspace(-12, 12, width)
    with Rewrites(replaces_blas=replaces_blas):
        product, layer = aten.mm.default(a, b), aten.tanh.default(aten.addmm.default(bias, a, b))
    torch.testing.assert_close(product, a @ b)
    torch.testing.assert_close(layer, torch.tanh(a @ b + bias))
    assert product.is_contiguous()  # the traced graph goes on to take views of it


@pytest.mark.parametrize(("replaces_blas", "left_to_blas"), [(False, 20), (True, 4)])
def test_only_the_first_products_of_a_long_graph_leave_blas(replaces_blas, left_to_blas):
    def power(x):
        with Rewrites(replaces_blas=replaces_blas):
            for _ in range(20):
                x = aten.mm.default(x, x)
        return x

    assert make_fx(power)(torch.eye(16)).code.count("aten.mm.") == left_to_blas
