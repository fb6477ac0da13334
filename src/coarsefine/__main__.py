"""`python -m coarsefine`."""

import sys

from coarsefine.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
