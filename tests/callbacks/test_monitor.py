import time

import matplotlib.pyplot as plt
import pytest
import torch
from fastai.callback.all import Callback, CSVLogger, EarlyStoppingCallback, SaveModelCallback, TrackerCallback

from fastai_memrecover import MemoryMonitor, OOMBackoff, free_memory, limit_memory
from fastai_memrecover.callbacks import monitor
from fastai_memrecover.core.device import MIB

from cards import FailOnce
from learners import assert_same, make_learner, mlp, vectors
from workloads import RESNET34


@pytest.mark.parametrize("add_time", [True, False])
def test_the_columns_reach_the_loggers_and_nothing_else_changes(add_time):
    def train(*cbs):
        learn = make_learner(
            mlp, vectors, cbs=[CSVLogger(), SaveModelCallback("accuracy"), EarlyStoppingCallback(), *cbs]
        )
        learn.recorder.add_time = add_time
        learn.fit(6, 0.1)
        return learn

    stock, learn = train(), train(MemoryMonitor, MemoryMonitor())
    assert_same(learn, stock, tolerance=0)
    table = learn.csv_logger.read_log()
    assert list(table.columns[3:6]) == ["accuracy", "peak_mib", "data_wait"] and len(table.columns) == 6 + add_time
    assert (table.peak_mib > 100).all() and table.data_wait.between(0, 1).all()
    assert learn.recorder.metric_names == stock.recorder.metric_names and len(learn.recorder.log) == len(table.columns)
    # fastai's trackers cannot follow a metric through `validate`.
    assert learn.remove_cb(TrackerCallback).validate() == stock.remove_cb(TrackerCallback).validate()


@pytest.mark.parametrize("loading, working, share", [(3, 1, 0.75), (0, 1, 0)])
def test_the_share_of_time_spent_waiting_for_data(loading, working, share, monkeypatch):
    clock = [0]

    def spend(seconds, value=None):
        clock[0] += seconds
        return value

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    learn = make_learner(mlp, vectors, cbs=[MemoryMonitor, Callback(after_pred=lambda _: spend(working))])
    for loader in learn.dls.loaders:
        loader.after_batch = lambda batch: spend(loading, batch)
    learn.fit(1)
    assert learn.recorder.log[-2] == share


def test_a_long_fit_keeps_few_samples_and_its_highest(monkeypatch):
    monkeypatch.setattr(monitor, "_MOST_SAMPLES", 40)
    learn = make_learner(mlp, vectors, cbs=MemoryMonitor)
    monkeypatch.setattr(
        "fastai_memrecover.core.backends.Cpu.take_peak",
        lambda _: MIB * (900 if vars(learn).get("train_iter") == 17 else 100),
    )
    learn.fit(60)
    history = learn.memory_monitor.history
    assert 10 < len(history) < 40 and max(sample.peak_mib for sample in history) == 900 and history[-1].batch == 299


def test_the_plot_shows_both_phases_the_limit_and_each_backoff():
    with pytest.raises(ValueError, match="nothing to plot"):
        MemoryMonitor().plot()
    learn = make_learner(cbs=FailOnce("backward", [1, 4]))
    learn.fit(2, cbs=[watcher := MemoryMonitor(), OOMBackoff])
    labels = watcher.plot().get_legend_handles_labels()[1]
    plt.close("all")
    assert [label.split(",")[0] for label in labels] == ["training", "validation", "limit", "change of plan"]
    assert watcher.backoffs == [1, 6]


@pytest.mark.cuda
def test_peaks_are_the_allocators_and_backoff_plans_the_same():
    def train(*cbs):
        learn = RESNET34._replace(bs=128).learner(cbs=cbs)
        torch.cuda.reset_peak_memory_stats()
        learn.fit(2)
        return learn

    train()  # cuDNN tries algorithms with large workspaces the first time
    free_memory()
    train()
    peak = torch.cuda.max_memory_allocated() / MIB
    free_memory()
    assert train(MemoryMonitor).recorder.log[-3] == pytest.approx(peak, rel=0.02)
    plans = []
    for cbs in [OOMBackoff], [OOMBackoff, MemoryMonitor]:
        free_memory()
        with limit_memory(2800):
            plans.append([change.plan for change in train(*cbs).oom_backoff.history])
    assert plans[0] == plans[1] != []
