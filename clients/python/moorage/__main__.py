"""Lets `python -m moorage` stand for the `moorage` command."""

from moorage_cli import main

if __name__ == "__main__":
    main(prog_name="moorage")
