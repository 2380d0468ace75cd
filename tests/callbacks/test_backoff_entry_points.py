"""Everything that people do with a Learner, in every application."""

from functools import partial

import pytest
import torch
from fastai.callback.all import Callback
from fastai.data.core import DataLoaders
from fastai.interpret import ClassificationInterpretation
from fastai.learner import Learner
from fastai.optimizer import SGD, Optimizer
from fastai.torch_core import set_seed
from fastai.vision.all import Normalize, TensorImage, Transform, aug_transforms, plt
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastai_memrecover import OOMBackoff
from fastai_memrecover.callbacks.batch import BatchRunner
from fastai_memrecover.plan.plans import Effect

import applications
from cards import Card, Cramped, FailOnce, out_of_memory
from learners import check_on_small_card, convnet, images, make_learner, outcome, resnet


def assert_same_values(result, expected, tolerance=1e-4):
    assert type(result) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            result.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor), rtol=tolerance, atol=tolerance
        )
    elif isinstance(expected, float):
        assert result == pytest.approx(expected, abs=tolerance)
    elif hasattr(expected, "__iter__") and not isinstance(expected, str):
        for each, other in zip(result, expected, strict=True):
            assert_same_values(each, other, tolerance)
    else:
        assert result == expected


def cramp(learn, room=3, part=lambda model: model):
    "The model, or a `part` of it, runs out of memory on more than `room` items, when it is not training."
    model = part(learn.model)
    forward = model.forward

    def cramped(*inputs):
        if len(inputs[0]) > room and not learn.model.training:
            raise out_of_memory()
        return forward(*inputs)

    model.forward = cramped
    return learn


def compare(make, use, spoil=cramp):
    def run(learn):
        set_seed(1)
        return use(learn)

    expected = run(make())
    with pytest.raises((torch.OutOfMemoryError, IndexError)):
        run(spoil(make()))
    learn = spoil(make()).add_cb(OOMBackoff(exact=True))
    assert_same_values(run(learn), expected)
    assert learn.oom_backoff.history
    return learn


def shown(learn):
    learn.show_results(max_n=4)
    titles = [axes.get_title() for axes in plt.gcf().axes]
    plt.close("all")
    return titles


def interpreted(learn):
    interpretation = ClassificationInterpretation.from_learner(learn)
    return torch.tensor(interpretation.confusion_matrix()), *interpretation.top_losses()


ENTRY_POINTS = {
    "validate": lambda learn: learn.validate(),
    "get_preds": lambda learn: learn.get_preds(with_input=True, with_loss=True, with_decoded=True),
    "training set": lambda learn: learn.get_preds(0),
    "no labels": lambda learn: learn.get_preds(dl=learn.dls.test_dl(learn.dls.valid.items)),
    "tta": lambda learn: learn.tta(n=2),
    "show_results": shown,
    "interpretation": interpreted,
}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_each_entry_point(entry, image_learner):
    compare(lambda: image_learner(aug_transforms()), ENTRY_POINTS[entry])


def test_predict(image_learner):
    def fail_once(learn):
        failures = iter([out_of_memory()])

        def fail(callback):
            if error := next(failures, None):
                raise error

        return learn.add_cb(Callback(after_pred=fail))

    compare(image_learner, lambda learn: learn.predict(learn.dls.valid.items[0]), fail_once)


def test_lr_find():
    curves = []

    def find(learn):
        learn.lr_find(num_it=8, end_lr=0.1, show_plot=False, suggest_funcs=None)

    check_on_small_card(0.6, train=lambda learn: (find(learn), curves.append(outcome(learn)["losses"])))
    assert len(curves[-1]) == 8


def test_device_memory_does_not_grow_with_the_data_set():
    peaks = []
    for items in 32, 320:
        learn = make_learner(lambda: Cramped(convnet(), lambda _: 5), items=(16, items), cbs=OOMBackoff)
        with Card().installed() as card:
            learn.get_preds(with_loss=True)
        peaks.append(card.peak)
    assert peaks[1] - peaks[0] < 288 * 200  # The results themselves, which a GPU run keeps on the host


@pytest.mark.parametrize("make", applications.APPLICATIONS)
def test_predictions_of_each_application_in_pieces(make):
    def predict(learn):
        learn.fit(1, 1e-3)
        return learn.final_record, learn.get_preds(reorder=make is not applications.language_model)

    encoder = (lambda model: model[0].module) if make is applications.text_classifier else lambda model: model
    learn = compare(make, predict, partial(cramp, part=encoder))
    assert learn.oom_backoff.history[0].pieces > 1


def test_a_model_whose_control_flow_reads_the_batch_is_not_split():
    "`SentenceEncoder` counts the texts that have begun, and at some lengths one text changes another's result."
    with pytest.raises(torch.OutOfMemoryError, match="validation batch 0"):
        cramp(applications.text_classifier()).get_preds(cbs=OOMBackoff)


@pytest.mark.parametrize(
    "make, share",
    [
        (lambda: applications.unet(size=32), 0.85),
        (lambda: applications.language_model(words=2000, bs=16), 0.8),
        (lambda: applications.text_classifier(length=120), 0.5),
        (applications.vision_transformer, 0.85),
    ],
    ids=["unet", "language model", "text classifier", "transformer"],
)
def test_training_each_application_on_a_small_card(make, share):
    def train(learn):
        learn.opt_func = SGD  # Adam would magnify the rounding of float32
        learn.create_opt()
        learn.fit(2, 1e-2)

    check_on_small_card(share, make, train, tolerance=1e-4, exact=True)


@pytest.mark.parametrize("make", applications.APPLICATIONS)
def test_with_enough_memory_the_peak_is_that_of_stock_fastai(make):
    class Peak(Callback):
        def before_batch(self):
            if (
                self.training and self.iter == 1
            ):  # The first batch's precautions are on the host, which is the card here
                card.peak = 0

        def after_train(self):
            peaks.append(card.peak)

    peaks = []
    for cbs in [], [OOMBackoff]:
        learn = make()
        with Card().installed() as card:
            learn.fit(1, cbs=[Peak, *cbs])
    assert peaks[1] <= (1.03 if "AWD_LSTM" in str(learn.model) else 1.01) * peaks[0]  # Its old hidden state is kept


@pytest.mark.parametrize("make", [applications.tabular, applications.collab])
def test_training_each_small_application_through_failures(make):
    def train(learn):
        learn.fit(1)
        return list(learn.model.state_dict().values())

    compare(make, train, lambda learn: learn.add_cb(FailOnce("backward", [0, 1])))


def test_one_very_long_text_slows_only_its_own_batch():
    def make():
        learn = applications.text_classifier()
        lengths = [16, 16, 96, 16, 16]
        learn.dls.loaders[0] = [(torch.randint(2, 30, (8, length)), torch.randint(2, (8,))) for length in lengths]
        learn.plans = []
        return learn.add_cb(Callback(after_loss=note))

    def note(callback):
        if callback.training and hasattr(callback, "oom_backoff"):
            (backoff,) = callback.oom_backoff.collaborators[BatchRunner]._retry.strategies
            callback.plans.append((callback.iter, backoff.plan.backs_off))

    learn, _ = check_on_small_card(0.6, make, lambda learn: learn.fit(1), tolerance=1e-5)
    assert list(dict(learn.plans).values()) == [False, False, True, False, False]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_plain_pytorch_model_and_loaders(compiled):
    def make():
        set_seed(0)
        x, y = images(48)
        loaders = [DataLoader(TensorDataset(x.float(), y), 16, shuffle=shuffle) for shuffle in (True, False)]
        model = torch.compile(resnet(4), backend="aot_eager") if compiled else resnet(4)
        return applications.silent(Learner(DataLoaders(*loaders, device="cpu"), model, nn.CrossEntropyLoss(), SGD))

    def train(learn):
        learn.fit(1, 0.1)
        return list(learn.model.state_dict().values())

    learn = compare(make, train, lambda learn: learn.add_cb(FailOnce("after_loss", [0], times=2)))
    assert "recomputing" in learn.oom_backoff.history[0].plan


def test_inputs_whose_first_axis_is_not_the_batch_are_not_split():
    def make():
        model = Cramped(nn.Sequential(nn.TransformerEncoderLayer(6, 2, 8, 0), nn.Linear(6, 3)), lambda _: 5)
        learn = make_learner(lambda: model, loss_func=lambda pred, y: nn.functional.cross_entropy(pred.mean(0), y))
        learn.dls.loaders = [[(torch.randn(8, 8, 6).double(), torch.randint(3, (8,)))]] * 2
        return learn

    with pytest.raises(torch.OutOfMemoryError, match="training batch 0"):
        make().fit(1, cbs=OOMBackoff)


class Crowded(Transform):
    "A batch transform that runs out of memory on more than `room` images, or on the calls in `failing`."

    order = 50

    def __init__(self, room=99, failing=()):
        super().__init__()
        self.room, self.failing, self.calls = room, failing, iter(range(999))

    def encodes(self, x: TensorImage):
        if len(x) > self.room or next(self.calls) in self.failing:
            raise out_of_memory()
        return x


class SeeBatches(Callback):
    def before_fit(self):
        self.seen = []

    def before_batch(self):
        self.seen.append((self.x.clone(), self.y.clone()))


def crowded(**options):
    def spoil(learn):
        learn.dls.add_tfms([Crowded(**options)], "after_batch")
        return learn

    return spoil


def batches_seen(learn):
    learn.fit(2, cbs=(watcher := SeeBatches()))
    return watcher.seen


def test_augmentation_is_repeated_with_the_same_draw(image_learner):
    compare(lambda: image_learner(aug_transforms()), batches_seen, crowded(failing=[1, 3, 9]))


def test_batch_transforms_in_pieces(image_learner):
    compare(lambda: image_learner([Normalize.from_stats(0.5, 0.2, cuda=False)]), batches_seen, crowded(room=3))


def test_augmentation_in_pieces_skips_and_repeats_no_item(image_learner):
    expected = batches_seen(image_learner(aug_transforms(size=8)))
    learn = crowded(room=3)(image_learner(aug_transforms(size=8), cbs=OOMBackoff))
    assert_same_values([y for _, y in batches_seen(learn)], [y for _, y in expected])
    assert (learn.oom_backoff.history[0].phase, learn.oom_backoff.history[0].effect) == (
        "training transforms",
        Effect.MASKS,
    )


@pytest.mark.parametrize("failures", [1, 2])
def test_moving_a_batch(failures, monkeypatch):
    errors, stock = iter([None, *(out_of_memory() for _ in range(failures))]), Learner._set_device

    def move(learn, batch):
        if error := next(errors, None):
            raise error
        return stock(learn, batch)

    monkeypatch.setattr(Learner, "_set_device", move)
    learn = make_learner(cbs=OOMBackoff)
    if failures == 1:
        assert len(batches_seen(learn)) == 10
    else:
        with pytest.raises(torch.OutOfMemoryError, match=r"training batch 1 needs 0 MiB on cpu.* held by"):
            learn.fit(1)


def test_a_step_that_runs_out_is_never_taken_twice(monkeypatch, capsys):
    def step(p, **_):
        stepped.append(p)
        if len(stepped) == 3:
            raise out_of_memory()

    stepped = []
    learn = make_learner(convnet, cbs=OOMBackoff, opt_func=lambda weights, lr: Optimizer(weights, [step], lr=lr))
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1)
    assert len(stepped) == 3 and "2 of 10 weight tensors have this batch's update" in capsys.readouterr().out
