"""Runs the `dsv4` command from a checkout."""

import sys

from serving.cli import main

sys.exit(main())
