"""`python -m shbjax`."""

from shbjax._cli import main

if __name__ == "__main__":
    main(prog_name="shbjax")
