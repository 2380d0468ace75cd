"""What no smaller batch can cure: one huge item, the optimizer's state, metrics, checkpoints and predictions."""

import copy
import io
from contextlib import redirect_stdout
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import SaveModelCallback
from fastai.layers import Flatten
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD, Adam, ranger
from fastai.torch_core import TensorBase
from fastai.vision.all import DynamicUnet, create_body
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torchvision.models import resnet18

from fastai_memrecover import OOMBackoff
from fastai_memrecover.learner.streaming import is_streamed, send_state_away
from fastai_memrecover.paging.store import store_of

from cards import FailOnce
from learners import DEVICES, assert_same, check_with_failures, convnet, head, make_learner, torch_optimizer, vectors
from real_limits import check, in_its_own_process, limited

pytestmark = pytest.mark.paging


def plans(learn):
    return " / ".join(change.plan for change in learn.oom_backoff.history)


def unet(size=384, **options):
    def model():
        return DynamicUnet(create_body(resnet18(), pretrained=False, cut=6), 3, (size, size))

    def data(count):
        return torch.randn(count, 3, size, size), torch.randint(3, (count, size, size))

    return make_learner(model, data, 1, (2, 1), opt_func=partial(SGD, mom=0.9), lr=1e-4, metrics=None, **options)


def volumes(**options):
    def model():
        blocks = [
            (nn.Conv3d(8, 8, (3, 1, 1), padding=(1, 0, 0)), nn.InstanceNorm3d(8), nn.Dropout(0.1)) for _ in range(3)
        ]
        return nn.Sequential(nn.Conv3d(1, 8, 1), *sum(blocks, ()), nn.AdaptiveAvgPool3d(1), Flatten(), nn.Linear(8, 3))

    def data(count):  # Each activation takes 32 MiB
        return torch.randn(count, 1, 128, 64, 64), torch.randint(3, (count,))

    return make_learner(model, data, 1, (3, 1), opt_func=SGD, **options)


@DEVICES
@in_its_own_process
def test_a_unet_on_one_image(device):
    learn, _ = check(partial(unet, 256), 130, device, exact=True)
    assert "wait on the host" in plans(learn)


@DEVICES
@in_its_own_process
def test_one_volume_in_less_than_three_of_its_activations(device):
    learn, _ = check(volumes, 90, device, exact=True)
    assert "wait on the host" in plans(learn)


OPTIMIZERS = {
    "Adam": Adam,
    "ranger": partial(ranger, k=2),
    "torch AdamW": torch_optimizer(torch.optim.AdamW),
    "RMSprop": torch_optimizer(torch.optim.RMSprop, momentum=0.9),
    "foreach": torch_optimizer(torch.optim.AdamW, foreach=True),
    "fused": torch_optimizer(torch.optim.Adam, fused=True),
}


def heavy(optimizer="Adam", **options):
    "Its weights take 64 MiB."

    def model():
        return nn.Sequential(nn.Linear(6, 1024), *(nn.Linear(1024, 1024) for _ in range(8)), nn.Linear(1024, 3))

    return make_learner(model, vectors, items=(64, 16), opt_func=OPTIMIZERS[optimizer], lr=1e-4, **options)


ROOM_FOR_GRADIENTS = 64 + 50


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@DEVICES
@in_its_own_process
def test_optimizer_state_that_does_not_fit(optimizer, device):
    learn, stock = check(partial(heavy, optimizer), ROOM_FOR_GRADIENTS, device)
    assert "state on the host" in plans(learn)
    learn.remove_cb(OOMBackoff)
    for each in learn, stock:
        torch.manual_seed(1)
        each.fit(1)
    assert_same(learn, stock)
    assert "step" not in vars(learn.opt)


@pytest.mark.parametrize("optimizer", ["Adam", "torch AdamW"])
@DEVICES
@in_its_own_process
def test_saving_loading_lr_find_and_unfreezing_with_state_on_the_host(optimizer, device):
    def train(learn):
        learn.model[1].requires_grad_(False)
        learn.fit(1)
        learn.save("frozen")
        learn.model[1].requires_grad_(True)
        learn.lr_find(num_it=3, show_plot=False, suggest_funcs=None, end_lr=1e-3)
        learn.fit(1)
        learn.load("frozen").fit(2, cbs=SaveModelCallback(with_opt=True))

    check(partial(heavy, optimizer), ROOM_FOR_GRADIENTS, device, train)


@DEVICES
@in_its_own_process
def test_state_comes_back_when_memory_does(device):
    learn, _ = check(heavy, ROOM_FOR_GRADIENTS, device)
    learn.fit(1)
    assert plans(learn).endswith("state on the device again")
    assert not any(store_of(w.device).holds(learn.opt.state[w]["grad_avg"]) for w in learn.model.parameters())


@pytest.mark.parametrize(
    "opt_func, mib", [(Adam, 240), (torch_optimizer(torch.optim.RMSprop), 165)], ids=["Adam", "RMSprop"]
)
@DEVICES
@in_its_own_process
def test_state_that_fits_and_temporaries_that_do_not(opt_func, mib, device):
    def table(**options):  # Of 64 MiB
        def model():
            return nn.Sequential(nn.Embedding(2**14, 512), nn.Linear(512, 3))

        return make_learner(model, lambda count: torch.randint(3, (2, count)), opt_func=opt_func, **options)

    check(table, mib + 20 * (device == "cuda"), device)


@DEVICES
@in_its_own_process
def test_a_step_that_has_room_nowhere_changes_nothing(device):
    (learn := heavy(device=device, cbs=OOMBackoff)).model.to(device)
    before, store = copy.deepcopy(learn.model.state_dict()), type(store_of(torch.device(device)))
    with pytest.MonkeyPatch.context() as patch, limited(ROOM_FOR_GRADIENTS, device):
        patch.setattr(store, "room", lambda _: 2**20)
        refusal = pytest.raises(torch.OutOfMemoryError, match=r"step needs .* has \d+ MiB and the .* 1 MiB. No weight")
        with refusal, redirect_stdout(printed := io.StringIO()):
            learn.fit(1)
    assert "Stopped inside" not in printed.getvalue()
    torch.testing.assert_close(learn.model.state_dict(), before, rtol=0, atol=0)


@DEVICES
@in_its_own_process
def test_weights_and_gradients_that_do_not_fit_are_named(device):
    (learn := heavy(device=device, cbs=OOMBackoff)).model.to(device)
    learn.validate()
    with limited(30, device), pytest.raises(torch.OutOfMemoryError, match=r"their gradients \(64 MiB\) must fit"):
        learn.fit(1)


@DEVICES
@in_its_own_process
def test_a_metric_that_does_not_fit(device):
    def full_size_error(pred, target):  # Through a tensor of 256 MiB
        return (F.interpolate(pred, scale_factor=8).argmax(1) == 3).double().mean().sqrt()

    def make(**options):
        def data(count):
            return torch.randn(count, 3, 64, 64), torch.randint(16, (count, 64, 64))

        return make_learner(partial(nn.Conv2d, 3, 16, 1), data, 8, (8, 16), metrics=full_size_error, **options)

    learn, _ = check(make, 120, device)
    assert learn.oom_backoff.history[-1].phase == "validation metrics"


@pytest.mark.parametrize("device", ["cpu"])  # They are on the host, wherever the model is
@in_its_own_process
def test_predictions_that_fit_only_once(device):
    def make():  # They take 128 MiB
        return make_learner(partial(nn.Linear, 6, 2**14), vectors, 64, (64, 1024), loss_func=CrossEntropyLossFlat())

    expected, learn = make().get_preds(), make()
    with pytest.raises((RuntimeError, TypeError, AttributeError)), limited(200, "cpu"):
        make().get_preds()
    with limited(200, "cpu"):
        actual = learn.get_preds(cbs=OOMBackoff)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)


class WithTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = convnet(), nn.Conv2d(3, 16, 1).requires_grad_(False)

    def forward(self, x):
        with torch.inference_mode():
            hints = [self.teacher(x).sin() for _ in range(4)]
            hint = hints[0].permute(0, 2, 3, 1).reshape(len(x), -1)[:, :3]
        return self.student(x) + hint.clone()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.output = nn.LSTM(8, 16, 2, batch_first=True), nn.Linear(16, 3)
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        return self.output(self.attention(self.rnn(x.flatten(1, 2))[0]).mean(1))


def normalised(norm, layout=torch.contiguous_format):
    layers = nn.Conv2d(3, 8, 3, padding=1), norm(), nn.Dropout(0.3), nn.Conv2d(8, 8, 3), head(8)
    return nn.Sequential(*layers).to(memory_format=layout)


SMALL_MODELS = {
    "GroupNorm": partial(normalised, partial(nn.GroupNorm, 4, 8)),
    "channels-last": partial(normalised, partial(nn.BatchNorm2d, 8), torch.channels_last),
    "a teacher in inference mode": WithTeacher,
    "LSTM and transformer": Reader,
}


@pytest.mark.parametrize("room", [2**16, 2**17, 2**18])
@pytest.mark.parametrize("model", SMALL_MODELS.values(), ids=SMALL_MODELS)
def test_small_models_in_little_room(model, room, always_paging):
    always_paging(room)
    learn = check_with_failures(
        lambda failing: make_learner(model, cbs=FailOnce("backward", [0] * failing)), exact=True
    )
    assert "wait on the host" in plans(learn)


def test_with_enough_memory_metrics_are_not_watched():
    def modes(pred, target):
        return torch.tensor(float(len(_get_current_dispatch_mode_stack())))

    assert make_learner(convnet, metrics=modes, cbs=OOMBackoff).validate()[1] == 0


def test_state_in_small_tensors_is_not_said_to_leave():
    weights = [nn.Parameter(torch.ones(2**16)) for _ in range(16)]
    assert not send_state_away(Adam(weights, 0.1)) and send_state_away(Adam([nn.Parameter(torch.ones(2**20))], 0.1))


def test_a_scheduler_can_be_made_while_the_state_is_away():
    def train(away):
        weight = nn.Parameter(torch.ones(2**18))
        weight.grad, opt = torch.ones_like(weight), torch.optim.Adam([weight])
        opt.step()
        assert not away or send_state_away(opt)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        assert is_streamed(opt) == away
        for _ in range(3):
            opt.step()
            scheduler.step()
        assert not is_streamed(opt)
        return weight

    assert train(away=True).equal(train(away=False))


class SparseWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rest = nn.Embedding(500, 32, sparse=True), nn.Sequential(nn.Tanh(), nn.Linear(32, 3))

    def forward(self, x):
        return self.rest(self.table(x)).mean(1)


@pytest.mark.parametrize("kind", [torch.as_tensor, TensorBase])
def test_sparse_gradients_in_little_room(kind, always_paging):
    def make(failing):
        return make_learner(
            SparseWords,
            lambda n: (kind(torch.randint(500, (n, 64))), torch.randint(3, (n,))),
            loss_func=CrossEntropyLossFlat(),
            opt_func=torch_optimizer(torch.optim.SGD),
            cbs=FailOnce("backward", [0] * failing),
        )

    always_paging(2**18)
    assert "wait on the host" in plans(check_with_failures(make, exact=True))
