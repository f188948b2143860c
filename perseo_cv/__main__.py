"""The entry point of `python -m perseo_cv`, which is equivalent to the `perseo-cv` command."""

from perseo_cv.cli import main

if __name__ == "__main__":
    main(prog_name="perseo-cv")
