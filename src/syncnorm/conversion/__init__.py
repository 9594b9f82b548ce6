"""Convert the layers of a model to synchronized ones, and back."""
