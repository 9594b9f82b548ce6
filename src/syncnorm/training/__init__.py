"""Tools for training: context managers, freezing, data loading and `DataParallel`."""
