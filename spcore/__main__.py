"""`python -m spcore` is the `spcore` command."""

from spcore.cli import main

if __name__ == "__main__":
    main()
