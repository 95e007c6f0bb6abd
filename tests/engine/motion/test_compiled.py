from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from clawfleet.engine.motion import compiled, inference
from clawfleet.engine.motion.manifest import Architecture
from clawfleet.engine.motion.network import Block

pytestmark = pytest.mark.skipif(not inference.can_compile(), reason="needs AVX2")


def draw(*shapes, seed=0):
    draws = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=draws) for shape in shapes]


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


def modules(width, ratio, heads, depth, gain=1):
    """The blocks of a base, those of a branch, and the branch's linear layers."""
    architecture = Architecture(hidden_dim=width, mlp_ratio=ratio, num_heads=heads)
    assert compiled.can_stack(architecture)
    base, branch = (nn.ModuleList(Block(architecture) for _ in range(depth)) for _ in range(2))
    base[0].attn.qkv.weight[: 2 * width] *= gain
    return base, branch, nn.ModuleList(nn.Linear(width, width) for _ in range(depth))


def in_float64(block, x, vectors):
    block, (shift1, scale1, gate1, shift2, scale2, gate2) = deepcopy(block).double(), vectors.double()
    x = x + gate1 * block.attn(torch.layer_norm(x, x.shape[-1:], scale1, shift1, 1e-6))
    return x + gate2 * block.mlp(torch.layer_norm(x, x.shape[-1:], scale2, shift2, 1e-6))


@pytest.mark.parametrize(("outputs", "inputs"), [(512, 1024), (219, 512), (512, 219), (1, 1), (70, 6)])
def test_an_output_is_one_chain_of_fused_multiply_adds(outputs, inputs):
    weight, bias, x = draw((outputs, inputs), (outputs,), (3, 5, inputs))
    chain = torch.zeros(3, 5, outputs)
    for index in range(inputs):  # float64 holds a product exactly
        chain = (x[..., index, None].double() * weight[:, index].double() + chain).float()
    assert torch.equal(compiled.CompiledLinear(weight, bias)(x), chain + bias)


def test_gelu_is_accurate_over_its_whole_range():
    x = torch.cat([torch.linspace(-12, 12, 9995), torch.tensor([0, 1e-30, 1e4, -1e4, 3e38])])[:, None]
    layer = compiled.CompiledLinear(torch.ones(1, 1), torch.zeros(1), gelu=True)
    np.testing.assert_allclose(layer(x), functional.gelu(x.double(), approximate="tanh"), rtol=3e-7, atol=3e-8)
    assert layer(torch.full((5, 1), torch.nan)).isnan().all()


@pytest.mark.parametrize(
    ("width", "ratio", "heads", "depth", "gain"),
    [(512, 2, 8, 1, 1), (64, 1, 4, 3, 1), (192, 4, 1, 2, 1), (64, 2, 2, 1, 12)],
)
def test_a_stack_is_accurate_and_has_the_same_bits_for_any_number_of_calls(width, ratio, heads, depth, gain):
    """A gain of 12 spreads the attention's scores over hundreds, beyond the range of float32's exp."""
    blocks, control_blocks, outputs = modules(width, ratio, heads, depth, gain)
    z, conditions, vectors, control_vectors = draw((16, 20, width), (16, 1, width), *[(6 * depth, width)] * 2)
    z[1] += 30  # a mean far larger than the spread
    expected = z.double()
    for layer, six in enumerate(torch.arange(6 * depth).split(6)):
        change = in_float64(control_blocks[layer], expected + conditions, control_vectors[six])
        expected = in_float64(blocks[layer], expected, vectors[six]) + deepcopy(outputs[layer]).double()(change)
    base, branch = compiled.BlockStack(blocks), compiled.BlockStack(control_blocks, outputs)

    def run(count, groups=(slice(None),), helper=None):
        controls = [(branch, rows, conditions[-count:][rows], control_vectors) for rows in groups]
        return base.run(z[-count:].clone(), vectors, controls, helper)

    together = run(16)
    errors = (together - expected[:, 5:]).norm(dim=(1, 2)) / expected[:, 5:].norm(dim=(1, 2))
    assert errors.max() < 1e-6 * gain
    for count in range(1, 16):
        assert torch.equal(run(count), together[-count:])
    with ThreadPoolExecutor(1) as helper:
        assert torch.equal(run(5, [slice(2), slice(2, 5)], helper), together[-5:])


def test_the_kernels_are_never_given_a_shape_that_they_would_read_beyond():
    layer = compiled.CompiledLinear(torch.ones(64, 64), torch.ones(64))
    for x in torch.ones(5, 32), torch.ones(6, 64), torch.ones(0, 64), torch.ones(5, 64).bfloat16():
        with pytest.raises(ValueError, match="cannot multiply"):
            layer(x)
    blocks, control_blocks, outputs = modules(64, 1, 4, 1)
    base, branch = compiled.BlockStack(blocks), compiled.BlockStack(control_blocks, outputs)
    z, vectors, conditions = torch.ones(2, 20, 64), torch.ones(6, 64), torch.ones(2, 1, 64)
    for arguments in (
        (z[:, 5:].clone(), vectors, []),
        (z[:0], vectors, []),
        (z[:1].expand(2, -1, -1), vectors, []),
        (z.bfloat16(), vectors, []),
        (z, vectors[:5], []),
        (z, vectors, [(branch, slice(2), conditions[:1], vectors)]),
        (z, vectors, [(branch, slice(2, 3), conditions[:1], vectors)]),
        (z, vectors, [(branch, slice(2), conditions, vectors[:5])]),
        (z, vectors, [(base, slice(2), conditions, vectors)]),
        (z, vectors, [(compiled.BlockStack(*modules(128, 1, 4, 1)[1:]), slice(2), conditions, vectors)]),
    ):
        with pytest.raises(ValueError, match=r"expected contiguous float32|shape of its base"):
            base.run(*arguments)


BACKEND = inference.KernelBackend(torch.device("cpu"), torch.bfloat16, Architecture())


@pytest.fixture
def streaming():
    if not inference.can_stream(512, 512):
        pytest.skip("this processor does not use the bfloat16 streaming kernel")


@pytest.mark.parametrize(("outputs", "inputs"), [(1536, 512), (512, 1024), (128, 128), (192, 96), (128, 219), (70, 64)])
def test_a_bfloat16_layer_has_onednns_bits(streaming, outputs, inputs):
    draws = torch.Generator().manual_seed(1)
    weight, bias, x = (torch.randn(n, generator=draws) for n in ((outputs, inputs), (outputs,), (9, 20, inputs)))
    layer, x = BACKEND.linear(weight, bias), x.bfloat16()
    by_onednn = inference._onednn_linear(inference._pack_for_onednn(weight.bfloat16()), bias.bfloat16())
    for rows in slice(1), slice(None):
        assert torch.equal(layer(x[rows]), by_onednn(x[rows]))
        assert torch.equal(layer(x[rows, 5:]), by_onednn(x[rows, 5:]))


def test_a_bfloat16_kernel_that_sums_in_another_order_is_not_used(streaming, monkeypatch):
    def in_float64(packed, bias):
        return lambda x: torch.nn.functional.linear(x.double(), packed.to_dense().double(), bias.double()).bfloat16()

    monkeypatch.setattr(inference, "_streamed_linear", in_float64)
    assert not inference.can_stream.__wrapped__(512, 512)


def test_the_bfloat16_kernel_is_never_given_a_shape_that_it_would_read_beyond(streaming):
    layer = BACKEND.linear(torch.ones(512, 512), torch.ones(512))
    for shape, kind in ((5, 256), torch.bfloat16), ((compiled.ROWS + 1, 512), torch.bfloat16), ((5, 512), torch.int8):
        with pytest.raises(ValueError, match="cannot multiply"):
            layer(torch.ones(shape, dtype=kind))
