"""Starts a worker of the embedded Ray. Ray's own launcher imports Ray first, only to set up environments.

No actor here asks for an environment, and that import would be a large part of each one's start.
"""

import os
import sys

if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, *(a for a in sys.argv[1:] if not a.startswith("--language="))])
