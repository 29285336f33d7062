import sys

from jaxloop._cli import main

sys.exit(main())
