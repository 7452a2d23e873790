"""Optimisers, with PyTorch's names, defaults and arithmetic."""

from convgrad.optim.algorithms import SGD, Adagrad, Adam, AdamW, RMSprop
from convgrad.optim.optimizer import Optimizer

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop"]
