"""Runs the command line for `python -m jaxpet`."""

from jaxpet.cli import main

if __name__ == "__main__":
    main()
