"""`python -m edgeward.board ROOT`, which edgeward-setup.service runs before each start of the services."""

import sys
from pathlib import Path

from edgeward.base.errors import EdgewardError
from edgeward.board.filesystem import BoardFilesystem
from edgeward.board.setup import set_up_board

try:
    print(set_up_board(BoardFilesystem(Path(sys.argv[1]))))
except EdgewardError as error:
    sys.exit(str(error))
