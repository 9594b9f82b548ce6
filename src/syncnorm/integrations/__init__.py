"""Thin adapters for other libraries. Each is imported by name, and none by `import syncnorm`."""
