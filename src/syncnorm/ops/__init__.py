"""The pipeline that serves every norm, and its derivatives. `pipeline.normalize` is the entry."""
