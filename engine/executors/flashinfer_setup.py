"""Import FlashInfer from here: it reads its environment as it compiles."""

import os
import sysconfig

# It compiles with ninja, which pip puts in a folder that is on PATH only while the venv is activated.
os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])

import flashinfer

__all__ = ["flashinfer"]
