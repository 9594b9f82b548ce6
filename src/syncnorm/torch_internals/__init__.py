"""The private names of PyTorch that syncnorm uses, behind small functions.

`tests/test_torch_internals.py` tests each one, so a change in PyTorch fails there first.
"""
