"""The `syncnorm` command."""

from syncnorm.cli.command import main

__all__ = ["main"]
