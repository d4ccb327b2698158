"""Runs one stage on the first GPU."""

import sys
from pathlib import Path

from .process import serve
from .sizes import FULL_SIZE

serve(sys.argv[1], Path(sys.argv[2]), FULL_SIZE)
