import sys

from shardparam.cli import main

sys.exit(main())
