"""The kernel benchmark: `python benchmarks/kernels.py --help`.

transformers imports any module named `kernels` that it finds, so for the other scripts here this one must stay empty.
"""

if __name__ == "__main__":
    from kernels_run import main

    raise SystemExit(main())
