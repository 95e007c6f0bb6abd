import pytest
import torch

from clawfleet.engine.motion import kernels, streaming
from clawfleet.engine.motion.modes import using_threads


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    with using_threads(1):
        if not kernels.can_stream(512, 512, request.param):
            pytest.skip("this processor keeps to oneDNN")
        yield request.param


@pytest.mark.parametrize(("outputs", "inputs"), [(1536, 512), (512, 1024), (128, 128), (192, 96), (128, 219), (70, 64)])
def test_a_layer_has_onednns_bits_on_one_thread_as_on_two(dtype, outputs, inputs):
    draws = torch.Generator().manual_seed(1)
    weight, bias, x = (torch.randn(n, generator=draws) for n in ((outputs, inputs), (outputs,), (9, 20, inputs)))
    layer, x = kernels.Backend(torch.device("cpu"), dtype, narrow=False).linear(weight, bias), x.to(dtype)
    with using_threads(2):
        expected = layer(x)
    for rows in slice(1), slice(None):
        assert torch.equal(layer(x[rows]), expected[rows])
        assert torch.equal(layer(x[rows, 5:]), expected[rows, 5:])


def test_a_kernel_that_sums_in_another_order_is_not_used(dtype, monkeypatch):
    def in_float64(packed, bias):
        return lambda x: torch.nn.functional.linear(x.double(), packed.to_dense().double(), bias.double()).to(dtype)

    monkeypatch.setattr(kernels, "_streamed", in_float64)
    assert not kernels.can_stream.__wrapped__(512, 512, dtype)


def test_the_kernel_is_never_given_a_shape_that_it_would_read_beyond(dtype):
    layer = kernels.Backend(torch.device("cpu"), dtype, narrow=False).linear(torch.ones(512, 512), torch.ones(512))
    for shape, kind in ((5, 256), dtype), ((streaming.ROWS + 1, 512), dtype), ((5, 512), torch.int8):
        with pytest.raises(ValueError, match="cannot multiply"):
            layer(torch.ones(shape, dtype=kind))
