"""Pooling, patches and lookups by index: one walk over windows, with different work in each."""
