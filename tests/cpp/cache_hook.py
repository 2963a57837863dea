"""Puts the hook that was compiled with the C++ tests, in the given folder, into the cache."""

import sys
from pathlib import Path

from commlens.capture import build, cache

# The cache calls this where it has no build of these sources for this torch.
build.compile_into = lambda folder, scratch: build.install(Path(sys.argv[1]), folder)
print(cache.find_or_build())
