"""Fresh virtual environments, for installing the distributions as users do."""

import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    """Returns what the command printed."""
    return subprocess.check_output(list(map(str, command)), text=True, timeout=900, **options)


class Venv:
    """Starts empty, without even pip."""

    def __init__(self, folder):
        call(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder = folder
        (self.site,) = folder.glob("lib/*/site-packages")
        self._python = folder / "bin" / "python"

    def pip(self, *arguments, **options):
        return call(sys.executable, "-m", "pip", "--python", self._python, *arguments, **options)

    def python(self, *arguments):
        return call(self._python, "-I", *arguments)

    def borrow_dependencies(self):
        """From the tests' environment, without the checkout's own install, which rests on a .pth file."""
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
