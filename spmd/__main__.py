import sys

from spmd._cli.main import main

sys.exit(main())
