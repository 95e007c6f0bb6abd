import numpy as np
import pytest
import torch
from torch.nn import functional

from clawfleet.engine.motion import compiled, kernels

pytestmark = pytest.mark.skipif(not kernels.can_compile(), reason="needs AVX2")


def draw(*shapes, seed=0):
    draws = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=draws) for shape in shapes]


def random_block(width, inner, heads, first, gain=1.0):
    """The compiled block, and the same block in float64."""
    shapes = (3 * width, width), (width, width), (inner, width), (width, inner)
    layers = [(w / w.shape[1] ** 0.5, w[:, 0].flip(0)) for w in draw(*shapes)]
    layers[0] = layers[0][0] * gain, layers[0][1]

    def exact(x, modulation):
        x, (shift1, scale1, gate1, shift2, scale2, gate2) = x.double(), modulation.double()

        def linear(number, x):
            return functional.linear(x, *(part.double() for part in layers[number]))

        mixed = kernels.attend(linear(0, torch.layer_norm(x, [width], scale1, shift1, 1e-6)), heads, 0)
        x = x + gate1 * linear(1, mixed)
        hidden = functional.gelu(linear(2, torch.layer_norm(x, [width], scale2, shift2, 1e-6)), approximate="tanh")
        return (x + gate2 * linear(3, hidden))[:, first:]

    return compiled.Block(layers, heads, first), exact


@pytest.mark.parametrize(("outputs", "inputs"), [(512, 1024), (219, 512), (512, 219), (1, 1), (70, 6)])
def test_an_output_is_one_chain_of_fused_multiply_adds(outputs, inputs):
    weight, bias, x = draw((outputs, inputs), (outputs,), (3, 5, inputs))
    chain = torch.zeros(3, 5, outputs)
    for index in range(inputs):  # float64 holds a product exactly
        chain = (x[..., index, None].double() * weight[:, index].double() + chain).float()
    assert torch.equal(compiled.Linear(weight, bias)(x), chain + bias)


def test_gelu_is_accurate_over_its_whole_range():
    x = torch.cat([torch.linspace(-12, 12, 9995), torch.tensor([0, 1e-30, 1e4, -1e4, 3e38])])[:, None]
    layer = compiled.Linear(torch.ones(1, 1), torch.zeros(1), gelu=True)
    np.testing.assert_allclose(layer(x), functional.gelu(x.double(), approximate="tanh"), rtol=3e-7, atol=3e-8)
    assert layer(torch.full((5, 1), torch.nan)).isnan().all()


@pytest.mark.parametrize(
    ("width", "inner", "heads", "first", "gain"),
    [(512, 1024, 8, 0, 1), (512, 1024, 8, 5, 1), (64, 64, 4, 0, 1), (192, 768, 1, 5, 1), (128, 256, 2, 0, 6)],
)
def test_a_block_is_accurate_and_has_the_same_bits_for_any_number_of_calls(width, inner, heads, first, gain):
    """A gain of 6 spreads the scores over hundreds, beyond the range of float32's exp."""
    block, exact = random_block(width, inner, heads, first, gain)
    x, modulation = draw((16, 20, width), (6, width), seed=1)
    x[1] += 30  # a mean far larger than the spread
    together, expected = block(x, modulation), exact(x, modulation)
    assert (together - expected).norm() < 1e-6 * gain**2 * expected.norm()
    for count in range(1, 16):
        assert torch.equal(block(x[-count:], modulation), together[-count:])


def test_the_kernels_are_never_given_a_shape_that_they_would_read_beyond():
    layer, (block, _) = compiled.Linear(torch.ones(64, 64), torch.ones(64)), random_block(64, 64, 4, 0)
    for x in torch.ones(5, 32), torch.ones(6, 64), torch.ones(0, 64), torch.ones(5, 64).bfloat16():
        with pytest.raises(ValueError, match="cannot multiply"):
            layer(x)
    for x, vectors in ((1, 15, 64), (6, 64)), ((0, 20, 64), (6, 64)), ((1, 20, 32), (6, 64)), ((1, 20, 64), (5, 64)):
        with pytest.raises(ValueError, match="a block takes"):
            block(torch.ones(x), torch.ones(vectors))
