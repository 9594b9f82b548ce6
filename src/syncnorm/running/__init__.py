"""Running moments without the module: computing, exchanging and storing them."""
