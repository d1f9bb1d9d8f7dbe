import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("given", "spins"), [({}, 1000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_torchs_waiting_threads_spin_briefly_unless_the_user_chose(given, spins):
    variables = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    variables |= given | {"OMP_DISPLAY_ENV": "VERBOSE"}
    loaded = subprocess.run([sys.executable, "-c", "import flows, torch"], env=variables, capture_output=True)
    assert f"GOMP_SPINCOUNT = '{spins}'".encode() in loaded.stderr
