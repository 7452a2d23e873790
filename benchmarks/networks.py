"""The models of `torch_models.py`. Each is a function that builds one, with its input's shape."""

import torch
from common import rival
from torch import nn


def unit(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Level(nn.Module):
    """One level of a U-Net, with all those below it."""

    def __init__(self, inputs, width, below):
        super().__init__()
        self.down = nn.Sequential(unit(inputs, width), unit(width, width))
        self.inner = None
        if below:
            rise = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.inner = nn.Sequential(nn.MaxPool2d(2), Level(width, 2 * width, below - 1), rise)
            self.up = nn.Sequential(unit(2 * width, width), unit(width, width))

    def forward(self, x):
        x = self.down(x)
        return x if self.inner is None else self.up(torch.cat([x, self.inner(x)], 1))


def unet():
    return nn.Sequential(Level(3, 32, 3), nn.Conv2d(32, 2, 1))


def vision(name):
    return lambda: (library := rival("torchvision")) and library.models.get_model(name)


class Encoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).last_hidden_state


def wav2vec2():
    if not (library := rival("transformers")):
        return None
    # These two draw their random numbers outside the model's graph.
    config = library.Wav2Vec2Config(layerdrop=0.0, mask_time_prob=0.0)
    return Encoder(library.Wav2Vec2Model(config))


def hifigan():
    if not (library := rival("transformers")):
        return None
    config = library.SpeechT5HifiGanConfig(normalize_before=False, initializer_range=0.03)
    return library.SpeechT5HifiGan(config)


# name: the builder, the batch in training, and an example's shape
MODELS = {
    "ResNet-50": (vision("resnet50"), 8, (3, 224, 224)),
    "MobileNetV2": (vision("mobilenet_v2"), 8, (3, 224, 224)),
    "EfficientNet-B0": (vision("efficientnet_b0"), 8, (3, 224, 224)),
    "ConvNeXt-T": (vision("convnext_tiny"), 8, (3, 224, 224)),
    "U-Net": (unet, 4, (3, 128, 128)),
    "wav2vec 2.0": (wav2vec2, 2, (48_000,)),
    "HiFi-GAN": (hifigan, 4, (32, 80)),
}
# Other kinds of block, by torchvision's names. They run only when asked for.
OTHERS = {
    name: (vision(name), 8, (3, 224, 224))
    for name in (
        *("densenet121", "mnasnet1_0", "mobilenet_v3_large", "mobilenet_v3_small"),
        *("regnet_y_400mf", "resnext50_32x4d", "shufflenet_v2_x1_0"),
    )
}
