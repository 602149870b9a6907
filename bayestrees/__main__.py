"""`python -m bayestrees` is the `bayestrees` command."""

from bayestrees.cli import main

if __name__ == "__main__":
    main()
