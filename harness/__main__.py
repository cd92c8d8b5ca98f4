"""`python -m harness`."""

from harness.frontends.cli.main import main

if __name__ == "__main__":
    main()
