"""Modules: parameters, buffers, train or eval."""
