"""The CPU backend, in Numba. Its entry points are in `backend.py` and `prepared.py`."""

from syncnorm.numba_support import import_numba

import_numba()
