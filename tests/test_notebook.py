"""The whole package in a real kernel."""

import pytest

from jupyter_kernels import ROOT, Kernel

SETUP = f"""
import gc, multiprocessing, sys, time, weakref
sys.path.append({str(ROOT / "tests")!r})
from fastai.vision.all import *
from fastai_memrecover import *
from cards import *
from learners import *

made = weakref.WeakSet()

class Note(Callback):
    def after_pred(self): made.add(self.pred.untyped_storage())

class Slow(Callback):
    def after_loss(self): print("press stop", flush=True); time.sleep(30)

def alive():
    gc.collect()
    return len(made)

gc.freeze()
"""


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    kernel.check(SETUP)
    yield kernel
    kernel.close()


def test_the_stop_button(kernel):
    assert "KeyboardInterrupt" in kernel.run("make_learner(cbs=[Note, Slow]).fit(1)").error
    kernel.check("assert alive() == 1; free_memory(); assert alive() == 0")
    shown = kernel.run("make_learner(cbs=[Note, Slow, CleanUpUnhandledException]).fit(1)").error
    assert "KeyboardInterrupt" in shown and "after_loss" in shown
    kernel.check("assert len(made) == 0")


def test_debugging_a_typo_and_carrying_on(kernel):
    kernel.run(
        "learn = make_learner(cbs=[Note, CleanUpUnhandledException], loss_func=lambda p, y: p.typo); learn.fit(1)"
    )
    assert "torch.Size([16, 3])" in kernel.run("%debug", answers=["p p.shape", "q"]).text
    kernel.check("assert alive() == 1 and len(learn.x) == 16")
    kernel.check("make_learner().fit(1, cbs=CleanUpUnhandledException); assert alive() == 0")


def test_an_error_in_a_loader_worker(kernel):
    cell = """
def train():
    learn = make_learner(mlp, vectors)
    made.add(learn.model)
    learn.dls.train = learn.dls.train.new(num_workers=1, create_batch=lambda items: 1 / 0)
    learn.fit(1)
train()"""
    assert "ZeroDivisionError" in kernel.run(cell).error
    kernel.check("assert alive() == 1 and multiprocessing.active_children()")
    kernel.check("free_memory(); assert alive() == 0 and not multiprocessing.active_children()")


def test_outputs_are_dropped_only_on_request(kernel):
    kernel.check("[1, 2, 3]")
    kernel.check("(lambda learn: made.add(learn.model) or learn)(make_learner()).to_fp16()")
    kernel.check("free_memory(); assert alive() == 1")
    kernel.check("free_memory(outputs=True); assert alive() == 0 and [1, 2, 3] in Out.values()")
    kernel.check("'next'")
    kernel.check("assert _ == 'next'")


def test_a_message_leaves_the_table_whole(kernel):
    model = "lambda: Cramped(convnet(), lambda module: 5 if module.training else 99)"
    cell = kernel.run(f"make_learner({model}).fit(2, cbs=[ProgressCallback, OOMBackoff])")
    assert len(cell.text.splitlines()) == 1 and cell.text.startswith("Out of memory in training batch 0")
    assert cell.html[-1].count("<tr>") == 3


def test_the_extension(kernel):
    build = """
def build():
    made.add((weights := torch.ones(2**24)).untyped_storage())
    raise out_of_memory()
build()"""
    kernel.check("%load_ext fastai_memrecover\n%reload_ext fastai_memrecover")
    kernel.check("assert [str(cb) for cb in make_learner().cbs[-2:]] == ['CleanUpUnhandledException', 'OOMBackoff']")
    once = kernel.check("make_learner(cbs=[OOMBackoff(exact=True), FailOnce('backward')]).fit(1)")
    assert once.count("Out of memory") == 1
    assert "Freed" in kernel.run(build).text
    kernel.check("assert len(made) == 0")
    kernel.check("%unload_ext fastai_memrecover")
    kernel.check("assert 'OOMBackoff' not in str(make_learner().cbs)")
    kernel.run(build)
    kernel.check("assert alive() == 1; free_memory()")


def test_the_report_names_a_forgotten_learner_an_output_and_a_traceback(kernel):
    kernel.check("free_memory(outputs=True); old = make_learner(lambda: nn.Linear(1024, 1024, bias=False))")
    kernel.check("torch.zeros(2**20)")
    kernel.run("(lambda activations: 1 / 0)(torch.zeros(2**22))")
    kernel.check("""
last, learner, output = memory_report().holders[:3]
assert last[:3] == ("the last traceback", 2**24, "free_memory()"), last
assert learner.name == "old" and learner.parts["weights"] == 2**23, learner
assert output[:2] == (f"Out[{max(Out)}]", 2**22), output""")
    assert "the last traceback" in kernel.run("memory_report()").html[0]
