import sys

from hvdsafe.cli.main import main

sys.exit(main())
