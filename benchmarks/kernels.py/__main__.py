"""The kernel benchmark: `python benchmarks/kernels.py --help`.

It is a folder, because a module named `kernels` here would hide transformers' package of that name from every script.
"""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from kernels_run import main  # noqa: E402

raise SystemExit(main())
