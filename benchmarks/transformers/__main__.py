import sys

from benchmarks.transformers.command import main

sys.exit(main(None))
