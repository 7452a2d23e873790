"""The public functions, their dispatch, and the back ends for NumPy and SciPy."""
