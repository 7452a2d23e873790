"""Save what the 3x3 layers of a trained ResNet-50 see, as data for `guard.py --trained`.

Each file holds one stride-1 layer's input `x`, weight `w` and output gradient `g`, for eight
photographs. `NN.npz` come from training mode and `eNN.npz` from evaluation mode.
"""

from pathlib import Path

import numpy as np
import skimage.data
import skimage.transform
import torch
import torch.nn.functional as F

MODEL = "timm/resnet50.a1_in1k"
PHOTOGRAPHS = {  # each with a fitting ImageNet class
    "astronaut": 518,
    "chelsea": 285,
    "coffee": 967,
    "rocket": 657,
    "camera": 872,
    "coins": 677,
    "brick": 825,
    "hubble_deep_field": 111,
}


def photographs(size: int) -> torch.Tensor:
    """Central squares, normalised as the model expects."""
    squares = []
    for name in PHOTOGRAPHS:
        image = getattr(skimage.data, name)()
        side = min(image.shape[:2])
        top, left = ((length - side) // 2 for length in image.shape[:2])
        square = np.atleast_3d(image[top : top + side, left : left + side])
        squares.append(skimage.transform.resize(square, (size, size)))
    mean, deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    batch = np.stack([(square - mean) / deviation for square in squares])
    return torch.tensor(batch.transpose(0, 3, 1, 2), dtype=torch.float32).contiguous()


def record(state: dict, x: torch.Tensor, training: bool) -> list[dict[str, np.ndarray]]:
    """Run the forward pass and the cross-entropy's backward pass."""
    layers = []

    def unit(x, conv, norm, stride=1):
        w = state[f"{conv}.weight"]
        y = F.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)
        if w.shape[-1] == 3 and stride == 1:
            layer = {"x": x.detach().numpy(), "w": w.numpy()}
            y.register_hook(lambda g: layer.update(g=g.numpy()))
            layers.append(layer)
        keys = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(y, *(state[f"{norm}.{key}"].clone() for key in keys), training)

    x = F.max_pool2d(unit(x.requires_grad_(), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, blocks in enumerate((3, 4, 6, 3), 1):
        for block in range(blocks):
            at, stride = f"layer{stage}.{block}.", 2 if stage > 1 and block == 0 else 1
            y = unit(x, at + "conv1", at + "bn1").relu()
            y = unit(y, at + "conv2", at + "bn2", stride).relu()
            y = unit(y, at + "conv3", at + "bn3")
            if block == 0:
                x = unit(x, at + "downsample.0", at + "downsample.1", stride)
            x = (x + y).relu()
    logits = F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])
    F.cross_entropy(logits, torch.tensor(list(PHOTOGRAPHS.values()))).backward()
    return layers


def save(folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    state = load_file(hf_hub_download(MODEL, "model.safetensors"))
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, training in (("", True), ("e", False)):
        for index, layer in enumerate(record(state, photographs(224), training)):
            np.savez(folder / f"{prefix}{index:02}.npz", **layer)
