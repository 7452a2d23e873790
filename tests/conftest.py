import os

# On a GPU, JAX would take most of the memory at once, and leave none to the other tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
