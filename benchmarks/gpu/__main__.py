import importlib.util
import sys

if __name__ == "__main__":
    if importlib.util.find_spec("torch") is None:
        sys.exit('error: the peers need PyTorch. In a checkout, run `pip install ".[peers]"`.')

    from benchmarks.gpu.command import main

    sys.exit(main())
