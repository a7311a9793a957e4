"""`python -m simulated_device SCRIPT [ARGUMENT ...]` runs a script with the device in place."""

import runpy
import sys
from pathlib import Path

del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
