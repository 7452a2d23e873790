"""The generated code. Every algorithm is a script of calls to these few kernels."""
