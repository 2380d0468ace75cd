"""Fixtures for a `vision_learner` on real files."""

import numpy as np
import pytest
from fastai.vision.all import ConvLayer, ImageDataLoaders, ResBlock, accuracy, nn, set_seed, vision_learner
from PIL import Image


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(44):
        (folder / "ab"[index % 2]).mkdir(exist_ok=True)
        pixels = generator.integers(256, size=(16, 16, 3), dtype="uint8")
        Image.fromarray(pixels).save(folder / "ab"[index % 2] / f"{index}.png")
    return folder


@pytest.fixture
def image_learner(image_folder):
    "Makes a seeded `vision_learner` on image files."

    def make(batch_tfms=None, device="cpu", **kwargs):
        set_seed(0)
        dls = ImageDataLoaders.from_folder(
            image_folder, valid_pct=0.28, seed=0, bs=8, num_workers=0, batch_tfms=batch_tfms, device=device
        )

        def arch(pretrained=False):
            return nn.Sequential(ConvLayer(3, 8), *(ResBlock(1, 8, 8) for _ in range(4)), nn.AdaptiveAvgPool2d(1))

        return vision_learner(dls, arch, pretrained=False, path=".", metrics=accuracy, **kwargs)

    return make
