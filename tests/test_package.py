import subprocess
import sys


def test_importing_the_package_leaves_torch_unloaded():
    code = "import sys, pyromix; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
