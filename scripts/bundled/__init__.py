"""The server's copies of `foredraft` and `foredraft_proto`, as a wheel installs them.

They go ahead of an installed foredraft-client, which lacks the internal stubs and may be of another version.
"""

import os
import sys

_FOLDER = os.path.dirname(__file__)
sys.path.insert(sys.path.index(os.path.dirname(_FOLDER)), _FOLDER)
