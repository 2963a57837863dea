"""Loads and sets up site_probe.cpp, for a script that is given that library and a directory."""

import ctypes
import os
import sys

_paths = sys.argv[2], "/plumbing/", os.path.dirname(os.__file__) + "/"
ctypes.PyDLL(sys.argv[1]).probe_setup(*map(os.fsencode, _paths))
library = ctypes.CDLL(sys.argv[1])  # which lets go of the GIL
