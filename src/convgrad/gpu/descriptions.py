"""Geometry's parsers with a memory, since parsing takes longer than a GPU needs for many layers."""

import torch

from convgrad import geometry
from convgrad.geometry import pooling
from convgrad.geometry.keys import remembered

describe = remembered(geometry.describe, torch.Size)
describe_transposed = remembered(geometry.describe_transposed, torch.Size)
describe_pooling = remembered(pooling.describe_pooling, torch.Size)
