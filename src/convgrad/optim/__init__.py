"""Optimisers, with PyTorch's names, defaults and arithmetic."""

from convgrad.optim import lr_scheduler
from convgrad.optim.algorithms import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from convgrad.optim.optimizer import Optimizer

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
