"""`python -m graphdsl` is the `graphdsl` command."""

from graphdsl.cli import main

if __name__ == "__main__":
    main(prog_name="graphdsl")
