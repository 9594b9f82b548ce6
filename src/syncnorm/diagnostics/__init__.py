"""Tools that look at a model and change nothing."""
