"""What users stored with 0.5.0 opens whole."""

import shutil
from pathlib import Path

import pytest
import torch
from fastai.learner import load_learner

from fastai_memrecover import HalfPrecision, OOMBackoff, convert_to_half

from stored import write

FOLDER = Path(write.__file__).parent
EXPECTED = torch.load(FOLDER / "expected.pt")


def test_a_checkpoint_with_optimizer_state():
    shutil.copy(FOLDER / "saved.pth", "saved.pth")
    learn = write.learner(Path(), [OOMBackoff(), HalfPrecision(torch.bfloat16)]).load("saved")
    torch.testing.assert_close(learn.model.state_dict(), EXPECTED["weights"], rtol=0, atol=0)
    state = learn.opt.state_dict()["state"]
    assert {each["step"] for each in state} == {4} and all(each["sqr_avg"].any() for each in state)
    learn.fit(1)
    assert {each["step"] for each in learn.opt.state_dict()["state"]} == {6}


def test_an_export():
    learn = load_learner(FOLDER / "exported.pkl")
    torch.testing.assert_close(learn.model.state_dict(), EXPECTED["weights"], rtol=0, atol=0)
    predictions, _ = learn.get_preds(dl=[(EXPECTED["x"],)], act=lambda x: x)
    torch.testing.assert_close(predictions, EXPECTED["fp32"])


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_converted_model(when):
    model = torch.load(FOLDER / f"converted_{when}_first_call.pt", weights_only=False)
    torch.testing.assert_close(model(EXPECTED["x"]), EXPECTED["half"], rtol=0, atol=0.01)
    assert model[0].weight.dtype is torch.bfloat16 and torch.equal(model[3].weight, EXPECTED["weights"]["3.weight"])
    assert convert_to_half(model, torch.bfloat16) is model


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_model_converted_today_names_the_same_code(when):
    model = convert_to_half(write.model().eval(), torch.bfloat16)
    if when == "after":
        model(EXPECTED["x"])
    torch.save(model, "today.pt")
    today, stored = map(
        torch.serialization.get_unsafe_globals_in_checkpoint, ["today.pt", FOLDER / f"converted_{when}_first_call.pt"]
    )
    assert (
        {name for name in today if "memrecover" in name} == {name for name in stored if "memrecover" in name} != set()
    )
