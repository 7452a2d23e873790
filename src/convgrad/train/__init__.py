"""Mini-batches, a training loop, metrics and checkpoints."""

from convgrad.train.batches import Batches
from convgrad.train.checkpoint import load, save
from convgrad.train.idx import read_idx
from convgrad.train.loop import fit, predict
from convgrad.train.metrics import accuracy, confusion_matrix

__all__ = ["Batches", "accuracy", "confusion_matrix", "fit", "load", "predict", "read_idx", "save"]
