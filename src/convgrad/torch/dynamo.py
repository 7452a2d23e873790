"""Importing this makes `torch.compile` record a call whole, without reading the parser.

It is a module apart because it loads the compiler, which eager calls should not wait for.
"""

import torch

from convgrad.torch import tracing

whole_call = torch.compiler.allow_in_graph(tracing.whole_call)
