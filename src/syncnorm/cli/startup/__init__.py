"""`syncnorm run` puts this directory on `PYTHONPATH`."""
