"""Ships the C++ sources in every wheel, and a binary too when torch is there to build against.

At import the loader takes that binary if it matches the installed torch, and otherwise compiles
the sources. So any way of installing works, and so does upgrading torch afterwards.
"""

import importlib.util
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

native = SimpleNamespace(**runpy.run_path("python/commlens/capture/build.py"))


class ShipSources(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "commlens")
        shutil.rmtree(package, ignore_errors=True)  # what an earlier build left
        super().run()
        if self.editable_mode:
            return
        for path in native.source_files():
            target = package / "_sources" / path
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


class CompileHook(build_ext):
    def run(self) -> None:
        if self.editable_mode:
            return  # the sources will change
        folder = Path(self.build_lib, "commlens", "_binaries", native.build_key())
        folder.mkdir(parents=True, exist_ok=True)
        try:
            native.compile_into(folder, scratch=folder)
        except native.BuildError as error:
            print(f"commlens: the hook is left for the first import: {error}", file=sys.stderr)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


has_torch = importlib.util.find_spec("torch") is not None
setup(
    cmdclass={"build_py": ShipSources, "build_ext": CompileHook},
    # Only makes the wheel specific to the platform: CMake knows the sources.
    ext_modules=[Extension("commlens._commlens", sources=[])] if has_torch else [],
)
