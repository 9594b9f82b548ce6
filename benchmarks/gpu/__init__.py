"""`make bench-gpu`: time syncnorm against PyTorch's layers on one GPU."""
