"""Train the network of digits.py, twice as wide, on Fashion-MNIST from a folder of IDX files.

Debian and Ubuntu have the files: `apt-get install dataset-fashion-mnist`.
"""

from pathlib import Path

import common
from digits import classify

FOLDER = Path("/usr/share/datasets/fashion-mnist")
NAMES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]


def main():
    parser = common.parser(__doc__, "fashion", epochs=4, devices=True)
    parser.add_argument("folder", type=Path, nargs="?", default=FOLDER, help=f"default: {FOLDER}")
    args = parser.parse_args()
    try:
        sets = common.idx_folder(args.folder, args.limit)
    except (OSError, ValueError) as error:
        parser.error(f"{error}\nDebian's dataset-fashion-mnist package installs the four files.")
    classify(*sets, NAMES, args, width=32, batch_size=128)


if __name__ == "__main__":
    main()
