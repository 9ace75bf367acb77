"""`python -m xts_torch`."""

import sys

from xts_torch.cli import main

if __name__ == "__main__":
    sys.exit(main())
