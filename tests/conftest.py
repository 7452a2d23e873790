import os

import pytest

# On a GPU, JAX would take most of the memory at once, and leave none to the other tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True, scope="session")
def no_saved_programs():
    """Tests change how programs are written, which must never reach the user's cache."""
    from convgrad.cpu.runtime import drafts

    drafts.EDITION = ""
