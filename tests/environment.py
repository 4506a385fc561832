"""What the processes that tests and benchmarks start need in their environment."""

import os
import pathlib


def python_path():
    """The checkout, and then this process's PYTHONPATH, where tensorferry itself may be."""
    root = str(pathlib.Path(__file__).parent.parent)
    return os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
