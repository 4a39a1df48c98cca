"""`unipool run` puts this folder on PYTHONPATH, so every Python under it installs the pool."""

import importlib
import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]

try:
    importlib.import_module("unipool").install()
except Exception as error:
    sys.stderr.write(f"unipool: {sys.executable} runs without the shared pool: {error}\n")

# Run the sitecustomize that this one hides, if there is one.
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ImportError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
