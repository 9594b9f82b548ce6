"""The synchronization state of a layer: its name, group, modes and error counts."""
