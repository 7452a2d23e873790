"""A pretrained ResNet-18 gives the same logits and gradients with and without convgrad.

    pip install 'convgrad[torch,demo]' huggingface_hub
    python examples/pretrained_resnet.py

The first run downloads the weights from the Hugging Face Hub.
Both float32 runs are compared with PyTorch in float64, which shows what rounding alone does.
"""

import sys
from collections import OrderedDict
from importlib.util import find_spec

import torch
from torch import nn

import convgrad.torch

MODEL = "timm/resnet18.a1_in1k"


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


def resnet18():
    """The network, under the parameter names that timm and torchvision use."""
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for n, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        blocks = Block(inputs, outputs, outputs // inputs), Block(outputs, outputs, 1)
        layers[f"layer{n}"] = nn.Sequential(*blocks)
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers)


def photographs():
    from skimage import data, transform

    images = [transform.resize(image(), (224, 224)) for image in (data.chelsea, data.coffee)]
    batch = torch.stack([torch.from_numpy(image) for image in images]).float()
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    return ((batch - mean) / deviation).permute(0, 3, 1, 2).contiguous()


def logits_and_gradients(model, images):
    logits = model(images)
    loss = nn.functional.cross_entropy(logits, torch.arange(len(images)))
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def main():
    packages = {"huggingface_hub": "huggingface_hub", "skimage": "scikit-image"}
    if missing := [package for module, package in packages.items() if not find_spec(module)]:
        sys.exit(f"This example needs more packages: pip install {' '.join(missing)}")

    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model, images = resnet18().eval(), photographs()
    model.load_state_dict(load_file(hf_hub_download(MODEL, "model.safetensors")))

    stock = logits_and_gradients(model, images)
    with convgrad.torch.enabled(always=True):
        ours = logits_and_gradients(model, images)
    exact = logits_and_gradients(model.double(), images.double())

    print(convgrad.torch.report())
    print(f"\nClasses: {stock[0].argmax(1).tolist()} stock, {ours[0].argmax(1).tolist()} convgrad")
    print("\n| Relative L2 difference | Logits | Gradients |\n| --- | ---: | ---: |")
    for name, results, baseline in (
        ("convgrad from stock", ours, stock),
        ("convgrad from float64", ours, exact),
        ("stock from float64", stock, exact),
    ):
        errors = [(a - b).norm() / b.norm() for a, b in zip(results, baseline, strict=True)]
        print(f"| {name} | {errors[0]:.1e} | {errors[1]:.1e} |")


if __name__ == "__main__":
    main()
