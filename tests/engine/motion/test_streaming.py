import pytest
import torch

from clawfleet.engine.motion import inference, streaming
from clawfleet.engine.motion.manifest import Architecture
from clawfleet.engine.motion.solver import using_threads

BACKEND = inference.KernelBackend(torch.device("cpu"), torch.bfloat16, Architecture())


@pytest.fixture(autouse=True)
def one_thread():
    with using_threads(1):
        if not inference.can_stream(512, 512):
            pytest.skip("this processor does not use the bfloat16 streaming kernel")
        yield


@pytest.mark.parametrize(("outputs", "inputs"), [(1536, 512), (512, 1024), (128, 128), (192, 96), (128, 219), (70, 64)])
def test_a_layer_has_onednns_bits(outputs, inputs):
    draws = torch.Generator().manual_seed(1)
    weight, bias, x = (torch.randn(n, generator=draws) for n in ((outputs, inputs), (outputs,), (9, 20, inputs)))
    layer, x = BACKEND.linear(weight, bias), x.bfloat16()
    by_onednn = inference._by_onednn(inference._pack(weight.bfloat16()), bias.bfloat16())
    for rows in slice(1), slice(None):
        assert torch.equal(layer(x[rows]), by_onednn(x[rows]))
        assert torch.equal(layer(x[rows, 5:]), by_onednn(x[rows, 5:]))


def test_a_kernel_that_sums_in_another_order_is_not_used(monkeypatch):
    def in_float64(packed, bias):
        return lambda x: torch.nn.functional.linear(x.double(), packed.to_dense().double(), bias.double()).bfloat16()

    monkeypatch.setattr(inference, "_streamed", in_float64)
    assert not inference.can_stream.__wrapped__(512, 512)


def test_the_kernel_is_never_given_a_shape_that_it_would_read_beyond():
    layer = BACKEND.linear(torch.ones(512, 512), torch.ones(512))
    for shape, kind in ((5, 256), torch.bfloat16), ((streaming.ROWS + 1, 512), torch.bfloat16), ((5, 512), torch.int8):
        with pytest.raises(ValueError, match="cannot multiply"):
            layer(torch.ones(shape, dtype=kind))
