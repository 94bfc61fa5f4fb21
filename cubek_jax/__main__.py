import sys

from cubek_jax._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
