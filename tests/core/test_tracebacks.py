"""Old tracebacks in real interpreters. These environments have no torch, so the module is loaded on its own."""

import pytest

from jupyter_kernels import ROOT, Kernel, python_of, run_interactively

SETUP = [
    "import gc, os, runpy, signal, sys, time, weakref",
    f"tracebacks = runpy.run_path({str(ROOT / 'fastai_memrecover/core/tracebacks.py')!r})",
    "def free():\n    tracebacks['release_all'](tracebacks['live_objects'](BaseException))\n    gc.collect()",
    "class Big: pass",
    "made = weakref.WeakSet()",
    "def big():\n    made.add(value := Big())\n    return value",
    "def alive():\n    gc.collect()\n    print('alive:', len(made))",
    "def plain():\n    model = big()\n    raise ValueError('a typo')",
    "def caught(fail):\n    try:\n        fail()\n    except Exception as error:\n        return error",
    "def chained():\n    raise KeyError('later') from caught(plain)",
    "def in_handler():\n    try:\n        plain()\n    except ValueError:\n        1 / 0",
    "def grouped():\n    raise ExceptionGroup('both', [caught(plain), caught(chained)])",
    "def attribute():\n    big().typo",
    "def closure():\n    model = big()\n    def inner():\n        return model, 1 / 0\n    inner()",
    "def generator():\n    model = big()\n    yield 1 / 0",
    "def slow():\n    model = big()\n    print('press stop', flush=True)\n    time.sleep(30)",
]
FAILURES = ["plain()", "chained()", "in_handler()", "grouped()", "attribute()", "closure()", "next(generator())"]


@pytest.fixture(scope="module", params=["3.11-ipython7", "3.11-ipython", "3.13-ipython7", "3.13-ipython"])
def kernel(request):
    kernel = Kernel(python_of(request.param))
    kernel.check("\n".join(SETUP))
    yield kernel
    kernel.close()


def assert_held_until_freed(kernel):
    assert "alive: 0" not in kernel.check("alive()")
    assert "alive: 0" in kernel.check("free(); alive()")


def test_each_kind_of_error(kernel):
    for failure in [*FAILURES, "slow()"]:
        kernel.run(failure)
        assert_held_until_freed(kernel)
        kernel.run(failure)
        assert "alive: 0" in kernel.check("free(); alive()"), f"{failure}, in the very next cell"


@pytest.mark.parametrize("afterwards", ["closure()", "not python", "%debug"])
def test_what_comes_after_an_error(kernel, afterwards):
    kernel.run("plain()")
    cell = kernel.run(afterwards, answers=["p model", "up", "q"])
    assert afterwards != "%debug" or "Big object" in cell.text
    assert afterwards == "not python" or "alive: 0" not in kernel.check("alive()")  # That one replaces the first
    assert "alive: 0" in kernel.check("free(); alive()")


def test_a_freed_traceback_still_prints_and_the_debugger_still_opens(kernel):
    kernel.run("chained()")
    kernel.check("free()")
    shown = kernel.run("%tb")
    assert "chained" in shown.error and "later" in shown.error and "Internal Python error" not in shown.text
    assert not kernel.run("%debug", answers=["where", "q"]).error


def test_an_error_freed_on_its_way_up_is_shown_with_its_source(kernel):
    cell = kernel.run("try:\n    plain()\nexcept ValueError as error:\n    tracebacks['release'](error)\n    raise")
    assert cell.error.count("a typo") == 2 and "alive: 0" in kernel.check("alive()")


def test_twenty_failures_leave_no_growth(kernel):
    counts = []
    for failure in (FAILURES * 3)[:20]:
        kernel.run(failure)
        counts.append(kernel.check("free(); print(len(made), len(tracebacks['live_objects'](BaseException)))").split())
    assert {held for held, _ in counts} == {"0"}
    assert max(int(errors) for _, errors in counts[7:]) <= max(int(errors) for _, errors in counts[:7])


@pytest.mark.parametrize("environment", ["3.11-ipython", "3.13-ipython"])
@pytest.mark.parametrize("afterwards", [[], ["import io, pdb; sys.stdin = io.StringIO('quit'); pdb.pm()"]])
def test_the_plain_interpreter(environment, afterwards):
    failures = [*FAILURES, "(lambda model: signal.raise_signal(signal.SIGINT))(big())"]
    lines = [line for failure in failures for line in (failure, *afterwards, "alive()", "free(); alive()")]
    output = run_interactively(python_of(environment), SETUP + lines).stdout
    counts = [int(part.split()[0]) for part in output.split("alive: ")[1:]]
    assert all(counts[::2]) and counts[1::2] == [0] * len(failures)
