"""`python -m dlviz`, which is the `dlviz` command."""

import sys

from .cli.main import main

if __name__ == "__main__":
    sys.exit(main())
