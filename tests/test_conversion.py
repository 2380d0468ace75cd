import copy
import io

import pytest
import torch
from fastai.layers import ConvLayer, SelfAttention, SigmoidRange
from fastai.tabular.model import TabularModel
from torch import nn

from fastai_memrecover import convert_to_half

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def assert_close_after_conversion(model, dtype, *inputs, tolerance=0.03, device="cpu"):
    model, inputs = model.to(device), [x.to(device) for x in inputs]
    expected = copy.deepcopy(model)(*inputs)
    keys, buffers = list(model.state_dict()), copy.deepcopy(dict(model.named_buffers()))
    assert convert_to_half(model, dtype) is model and list(model.state_dict()) == keys
    torch.testing.assert_close(dict(model.named_buffers()), buffers, rtol=0, atol=0)
    output = model(*inputs)
    assert (
        output.dtype is torch.float32 and (output - expected).norm() <= tolerance * (expected - expected.mean()).norm()
    )
    assert any(weight.dtype is dtype for weight in model.parameters())
    return output


def between_layers(middle, shape=()):
    unflatten = nn.Unflatten(1, (-1, *shape)) if shape else nn.Identity()
    return nn.Sequential(nn.Linear(5, 32), unflatten, middle, nn.Flatten(), nn.Linear(32, 32), nn.Linear(32, 3))


class MyBatchNorm(nn.BatchNorm1d):
    pass


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "kind, shape",
    [
        (nn.BatchNorm1d, ()),
        (nn.BatchNorm2d, (2, 2)),
        (nn.BatchNorm3d, (2, 2, 2)),
        (nn.SyncBatchNorm, ()),
        (MyBatchNorm, ()),
    ],
)
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
def test_every_batchnorm_stays_in_fp32(dtype, kind, shape, options, training, device):
    torch.manual_seed(0)
    norm = kind(32 // 2 ** len(shape), **options)
    assert_close_after_conversion(between_layers(norm, shape).train(training), dtype, torch.randn(16, 5), device=device)
    assert {tensor.dtype for tensor in norm.state_dict().values()} <= {torch.float32, torch.int64}


def test_a_large_running_variance_is_never_cast(dtype):
    model = between_layers(nn.BatchNorm1d(32))
    model[2].running_var.fill_(1000001)
    assert (convert_to_half(model, dtype)[2].running_var == 1000001).all()
    assert not (copy.deepcopy(model).to(dtype).float()[2].running_var == 1000001).any()


class HandWrittenNorm(nn.Module):
    def forward(self, x):
        return x * (x * x).mean(-1, keepdim=True).rsqrt()


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("position", torch.arange(3000.0, 3032.0))

    def forward(self, x):
        return x * self.position.sin()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "middle",
    [
        nn.LayerNorm(8),
        nn.GroupNorm(2, 4),
        nn.RMSNorm(8),
        nn.InstanceNorm1d(4, affine=True),
        nn.LocalResponseNorm(2),
        HandWrittenNorm(),
        nn.Sequential(nn.Flatten(), Positions()),
        nn.PReLU(),
        nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        nn.Sequential(nn.LayerNorm(8), nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)),
    ],
    ids=lambda middle: type(middle).__name__,
)
def test_other_layers_stay_correct_on_large_values(dtype, middle, device):
    torch.manual_seed(0)
    assert_close_after_conversion(
        between_layers(copy.deepcopy(middle), (8,)), dtype, 1000 * torch.randn(16, 5), device=device
    )


def test_spectral_norm(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(ConvLayer(3, 8), attention := SelfAttention(8), nn.Conv2d(8, 2, 1))
    nn.init.ones_(attention.gamma)
    assert_close_after_conversion(model, dtype, torch.randn(4, 3, 4, 4))


def test_years_and_prices_reach_batchnorm_whole_and_y_range_is_fine(dtype):
    torch.manual_seed(0)
    model = TabularModel([(4, 3)], 2, 1, [32], y_range=(8, 12))
    columns = torch.stack([2017 + 3 * torch.rand(512), 1e5 * (1 + torch.rand(512))], 1)
    assert len(assert_close_after_conversion(model, dtype, torch.randint(4, (512, 1)), columns).unique()) > 500


def test_an_output_layer_that_is_not_defined_last(dtype):
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = (
                nn.Sequential(nn.Linear(8, 1), SigmoidRange(8, 12)),
                nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 8)),
            )

        def forward(self, x):
            return self.head(self.body(x))

    torch.manual_seed(0)
    assert len(assert_close_after_conversion(HeadFirst(), dtype, torch.randn(512, 5)).unique()) > 500
    model = HeadFirst()
    weight = model.head[0].weight.detach().clone()
    convert_to_half(model, dtype).head[0].bias.data.fill_(2)
    model(torch.randn(4, 5))
    assert torch.equal(model.head[0].weight, weight) and model.head[0].bias == 2


def test_a_weight_beyond_the_range_is_never_infinite(dtype):
    torch.manual_seed(0)
    model = between_layers(nn.BatchNorm1d(32))
    model[0].weight.data[0] = 1e6
    assert_close_after_conversion(model, dtype, torch.randn(16, 5))


@pytest.mark.parametrize("last", [True, False])
def test_tied_weights_stay_tied(dtype, last):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9), nn.Identity() if last else nn.Linear(9, 2)
    )
    model[2].weight = model[0].weight
    assert_close_after_conversion(model, dtype, torch.randint(9, (16,)))
    assert model[2].weight is model[0].weight and model[0].weight.dtype is (torch.float32 if last else dtype)


@pytest.mark.parametrize("called", [True, False])
def test_copies_are_independent(dtype, called):
    model, x, file = convert_to_half(between_layers(nn.ReLU()), dtype), torch.randn(4, 5), io.BytesIO()
    expected = (model if called else copy.deepcopy(model))(x)
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(model[-1].weight)
    assert all(torch.equal(each(x), expected) for each in copies)


def test_bad_input_is_refused_and_nothing_is_changed(dtype):
    model = between_layers(nn.ReLU())
    with pytest.raises(ValueError, match="dtype must be"):
        convert_to_half(model, torch.float32)
    assert convert_to_half(convert_to_half(model, dtype), dtype) is model
    with pytest.raises(ValueError, match="already"):
        convert_to_half(model, ({torch.float16, torch.bfloat16} - {dtype}).pop())
    with pytest.raises(ValueError, match="float32"):
        convert_to_half(nn.Linear(2, 2).double(), dtype)
