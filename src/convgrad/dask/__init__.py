"""The back end for Dask arrays. It has no public names: pass the arrays to `convgrad` itself.

>>> import dask.array as da
>>> import convgrad as cg
>>> x = da.from_array([[[1.0, 2.0, 4.0, 8.0]]], chunks=(1, 1, 2))
>>> cg.conv(x, [[[-1.0, 1.0]]], padding="causal").compute()
array([[[1., 1., 2., 4.]]])
"""

__all__: list[str] = []
