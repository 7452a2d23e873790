"""The demo, cut to fewer steps, must still recover the kernel and sharpen the photograph."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "deblur.py"


def test_deblur(tmp_path):
    picture = tmp_path / "deblur.png"
    flags = ["--kernel-steps", "200", "--image-steps", "12", "--output", picture]
    output = subprocess.check_output([sys.executable, SCRIPT, *flags], text=True)
    assert float(re.search(r"([\d.]+)% error", output)[1]) < 15
    before, after = map(float, re.findall(r"([\d.]+) dB", output))
    assert after > before + 3
    assert picture.read_bytes().startswith(b"\x89PNG")
