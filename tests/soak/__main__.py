"""Runs one actor: MODULE:CLASS, the seconds between its steps, and its options in JSON."""

import json
import os
import pkgutil
import sys

os.nice(1)
pkgutil.resolve_name(sys.argv[1])(**json.loads(sys.argv[3])).run(float(sys.argv[2]))
